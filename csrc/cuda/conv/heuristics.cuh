// Every choice of an instruction, a tile and a count of stages for the convolution kernels.
//
// The choices follow from the layer's sizes and the card's limits alone, never from timing, so a layer gives
// the same bits on every run.
#pragma once

#include <climits>
#include <cmath>

#include "cuda/conv/math.cuh"
#include "cuda/launch.cuh"
#include "interface/conv.h"

namespace sparsepool {

// Shared memory in a multiprocessor. From sm_80 on, each block costs 1 KB of it beyond what it asks for.
constexpr int shared_memory_of(int capability) {
  if (capability == 75) return 64 * 1024;
  if (capability == 80 || capability == 87) return 164 * 1024;
  return capability >= 90 && capability < 120 ? 228 * 1024 : 100 * 1024;
}
constexpr int kReservedPerBlock = 1024;

// How a kernel multiplies.
struct Engine {
  Unit unit;
  int element_bytes;
  bool wgmma;

  template <typename M>
  static constexpr Engine of(bool wgmma) {
    return {M::kUnit, sizeof(typename M::T), wgmma};
  }
};

// What a launch is planned for: the card in use or, to test their choices on it, another.
struct Target : Engine {
  int multiprocessors;
  int shared_memory;

  template <typename Args>
  static Target of(const Args& args, const Launch& launch) {
    const DType dtype = args.dtype;
    const Instructions& allowed = args.instructions;
    const Gpu gpu = gpu_of(launch);
    const int capability = allowed.capability ? allowed.capability : gpu.capability;
    // Three products pay where TF32 has over three times the rate of float32. On RTX cards it has the same.
    const bool split_pays = capability == 80 || capability == 90 || capability / 10 == 10;
    Unit unit = Unit::tensor_cores;
    if (gpu.architecture < 80) {
      if (dtype != DType::float16) unit = Unit::fma;
    } else if (dtype == DType::float32 && (!args.tf32 || capability < 80)) {
      unit = split_pays ? Unit::split_tf32 : Unit::fma;
    }
    const bool wgmma = allowed.wgmma && capability == 90 && on_hopper(launch);
    const int shared_memory = allowed.capability ? shared_memory_of(capability) : INT_MAX;
    return {{unit, dtype == DType::float32 ? 4 : 2, wgmma},
            gpu.multiprocessors,
            std::min(shared_memory, gpu.shared_per_multiprocessor)};
  }
};

// ---- Forward and input gradient

// A stem's kernel needs the tensor cores, and a table that is not cut into tiles.
inline bool takes_narrow_kernel(const ConvArgs& args, const Target& target) {
  return args.pitch == 8 && !args.table.used && target.unit != Unit::fma;
}

// Up to 32 output channels, mma.sync is the faster on Hopper too, since it skips 16 rows at a time.
inline bool forward_takes_wgmma(const ConvArgs& args, const Target& target) {
  return target.wgmma && (args.out_channels > 32 || target.unit == Unit::split_tf32);
}

constexpr int kMaxGroups = 4;  // of kTileSlots rows in a tile
constexpr int kMaxSplits = 4;
constexpr int kMaxRingStages = 16;

// What a block keeps in shared memory beside its stages.
constexpr int control_bytes(int n) { return 5504 + 8 * n; }

// Whether there is a kernel for tiles of `n` output channels, and stages of `k_bytes` of each row. Without
// the tensor cores, and with three products for one, 128 channels leave too few registers and a longer stage
// gains nothing.
constexpr bool has_tile(const Engine& engine, int n, int k_bytes) {
  if (engine.unit != Unit::tensor_cores) return n <= 96 && k_bytes <= (engine.wgmma ? 128 : 64);
  return k_bytes <= 128 || (engine.element_bytes == 2 && (engine.wgmma || n >= 96));
}

// The most groups in a block, and blocks on a multiprocessor, that the registers allow. Narrow tiles wait for
// their producer, so they come in twos.
struct Residency {
  int groups, blocks;
};
constexpr Residency residency(const Engine& engine, int n) {
  if (!engine.wgmma) return {4, n == 32 && engine.unit == Unit::tensor_cores ? 2 : 1};
  if (engine.unit == Unit::split_tf32) return {n > 64 ? 2 : n > 32 ? 3 : 4, 1};
  if (engine.element_bytes == 4 && n > 32) return {n > 96 ? 3 : 4, 1};
  return n > 64 ? Residency{4, 1} : Residency{3, 2};
}

struct ForwardPlan {
  int n;        // output channels in a tile
  int groups;   // of kTileSlots rows in a tile
  int k_bytes;  // of each input row in a stage: 64, 128 or 192
  int splits;   // blocks that share a tile's offsets
  int stages;
  int stage_bytes;
  int most_blocks;  // A block takes many tiles, and is persistent, if there are more than these.
};

// The time of one step of a tile, in no particular unit. It is a fit to Hopper's times for a U-Net's layers,
// from a thousand rows to a million: wgmma waits for rows from the cache, and mma.sync for its products.
constexpr float cost_of_step(const Engine& engine, int n, int groups) {
  return engine.wgmma ? groups * (16 + 0.4f * n) + 0.3f * n + 40 : groups * (8 + n) + 0.5f * n;
}

// A large tile shares its weights among more rows, but may leave multiprocessors idle unless it is split.
inline ForwardPlan plan_forward(const ConvArgs& args, const Target& target) {
  ForwardPlan plan{};
  float least = INFINITY, rounds = 0;
  // Clusters leave some multiprocessors over, and adding their sums takes as long as six stages of 128 bytes.
  const int offsets = args.table.offsets, row_bytes = args.pitch * target.element_bytes;
  const int most_splits = target.wgmma ? std::min(kMaxSplits, offsets / 4) : 1;
  const int in_clusters = target.multiprocessors * 23 / 25;
  const float joining = 6.f / offsets / ceil_div(row_bytes, 128);
  for (const int n : {128, 96, 64, 32}) {
    if (!has_tile(target, n, 64)) continue;
    // On mma.sync, two groups are a warp for each of a multiprocessor's four schedulers. With the producer's,
    // no block has fewer than eight warps.
    for (int groups = residency(target, n).groups; groups > 0; groups -= target.wgmma ? 1 : 2) {
      const int64_t tiles = ceil_div(args.table.slots, groups * kTileSlots) * ceil_div(args.out_channels, n);
      const float in_turn = std::max(float(tiles) / target.multiprocessors, 1.f);
      const auto consider = [&](int splits, float length) {
        const float cost = length * cost_of_step(target, n, groups);
        if (cost < least)
          least = cost, rounds = in_turn, plan.n = n, plan.groups = groups, plan.splits = splits;
      };
      consider(1, in_turn + 0.3f * std::min(in_turn - 1, 1.f));
      for (int splits = 2; splits <= most_splits && n > 32 && tiles * splits <= in_clusters; ++splits)
        consider(splits, float(ceil_div(offsets, splits)) / offsets + joining);
    }
  }

  // In 100 KB, two blocks would leave each too few stages.
  const int blocks = rounds > 1 && target.shared_memory > 128 * 1024 ? residency(target, plan.n).blocks : 1;
  // A persistent block gathers during the tile before. But if tiles are long and few, the GPU balances them
  // better.
  const bool persistent = args.table.offsets <= 8 || plan.n <= 64 || rounds > 3.4f;
  plan.most_blocks = persistent && plan.splits == 1 ? blocks * target.multiprocessors : INT_MAX;

  // Longer stages mean fewer barriers, and whole cache lines. They must add no padding, and leave mma.sync
  // three stages.
  const int room = target.shared_memory / blocks - kReservedPerBlock - control_bytes(plan.n);
  const int rows = (target.unit == Unit::split_tf32 ? 2 : 1) * plan.n + plan.groups * kTileSlots;
  const auto fits = [&](int k_bytes) {
    return has_tile(target, plan.n, k_bytes) && (target.wgmma || 3 * rows * k_bytes <= room);
  };
  plan.k_bytes = 64;
  if (round_up(row_bytes, 64) % 128 == 0 && fits(128)) plan.k_bytes = 128;
  // A thread's three slabs must lie in one matrix.
  const int tail_bytes = args.tail.pitch * target.element_bytes;
  if (row_bytes % 192 == 0 && tail_bytes % 192 == 0 && fits(192)) plan.k_bytes = 192;
  plan.stage_bytes = rows * plan.k_bytes;
  plan.stages = std::min(kMaxRingStages, room / plan.stage_bytes);
  return plan;
}

// So sm_75 has two stages of the largest tile, and never three long ones of the smallest.
static_assert(2 * (128 + kMaxGroups * kTileSlots) * 64 <=
              shared_memory_of(75) - kReservedPerBlock - control_bytes(128));
static_assert(3 * (32 + 2 * kTileSlots) * 128 > shared_memory_of(75) - kReservedPerBlock - control_bytes(32));

// A small layer would gain less from a WeightMap than making one costs the host.
inline bool takes_weight_map(const ConvArgs& args, const Target& target) {
  const float products = float(args.table.slots) * args.table.offsets * args.pitch * args.out_channels;
  return products >= 0x1p26f * target.multiprocessors;
}

// ---- Weight gradient

constexpr int kMaxWeightGradStages = 4;

// Blocks of four warps that the registers allow on a multiprocessor, for a square tile of mma.sync.
constexpr int weight_grad_blocks(int side) { return side > 96 ? 2 : side > 64 ? 3 : 4; }
constexpr int pairs_in_stage(int side, int element_bytes) { return (side > 32 ? 64 : 128) / element_bytes; }
constexpr int weight_grad_bytes(int side, int element_bytes, int stages) {
  const int for_each_pair = 2 * (stages * (side + 8) * element_bytes + 2 * kMaxWeightGradStages * 4);
  return pairs_in_stage(side, element_bytes) * for_each_pair;
}

struct SquarePlan {
  int side, stages, blocks;
};

// The widest tile up to `side` of which two blocks, eight warps, fit a multiprocessor. Stages give way to
// blocks.
constexpr SquarePlan fit_square(int side, int element_bytes, int shared_memory) {
  for (;; side = side / 64 * 32) {
    for (int blocks = weight_grad_blocks(side); blocks >= 2; --blocks) {
      for (int stages = kMaxWeightGradStages; stages >= 2; --stages) {
        if (blocks * (weight_grad_bytes(side, element_bytes, stages) + kReservedPerBlock) <= shared_memory)
          return {side, stages, blocks};
      }
    }
  }
}

static_assert(fit_square(128, 2, shared_memory_of(86)).side == 128 &&
              fit_square(128, 4, shared_memory_of(86)).side == 128);

inline SquarePlan plan_square(const ConvWeightGradArgs& args, const Target& target) {
  // The narrowest side that needs no more tiles than the widest.
  const auto side_for = [](int channels) {
    return round_up(ceil_div(channels, ceil_div(channels, 128)), 32);
  };
  return fit_square(std::max(side_for(args.out_channels), side_for(args.pitch)), target.element_bytes,
                    target.shared_memory);
}

// Narrow layers are faster on mma.sync, and wgmma cannot transpose TF32.
inline bool weight_grad_takes_wgmma(const ConvWeightGradArgs& args, const Target& target) {
  return target.wgmma && args.dtype != DType::float32 && std::max(args.out_channels, args.pitch) > 64;
}

// Input channels in a tile of wgmma: as many as the registers allow, in whole slabs.
inline int weight_grad_wgmma_width(int pitch) { return round_up(ceil_div(pitch, ceil_div(pitch, 256)), 64); }

// How many parts the sum over the pairs is split into. Blocks come in whole waves. Long lists get a few
// splits an offset, to even them out. But no block should have so few pairs that storing its sums takes
// longer.
inline int count_splits(const Pairs& pairs, int tiles, int blocks_in_wave) {
  const int64_t offsets = pairs.offsets, most_pairs = pairs.rows * offsets;
  const int64_t wanted = offsets + std::min<int64_t>({2 * offsets, 1024, most_pairs / 16384});
  return std::min(round_up(wanted * tiles, blocks_in_wave) / tiles, offsets + most_pairs / 1024);
}

}  // namespace sparsepool
