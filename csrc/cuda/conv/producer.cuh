// The gathering half of the implicit GEMM, which the mma.sync and the wgmma kernel share.
//
// A block's first four warps are its producer. Offset by offset they fill a ring of stages with the tile's
// input rows and that offset's weights, running ahead into the next tile. Each consumer multiplies the stages
// in which its own rows have neighbours, and lets the rest pass. So a large tile shares the weights, yet
// skips offsets as a small one would.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/ring.cuh"
#include "cuda/conv/schedule.cuh"

namespace sparsepool {

constexpr int kStepsAhead = 4;   // how far the neighbours are read before their rows
constexpr int kPieceSlots = 16;  // A producer warp gathers one such piece of each group.

// A stage holds kBytes of each row, in one or three slabs. A slab has the weights' rows, then a row for each
// slot.
template <typename M, int kColumns, int kBytes>
struct StageLayout {
  static constexpr int N = kColumns, kParts = M::kWeightParts, kWeightRows = kParts * N, kKBytes = kBytes;
  static constexpr int kRowBytes = kBytes == 128 ? 128 : 64, kSlabs = kBytes / kRowBytes;
  static constexpr int kChunks = kRowBytes / 16, kRowsAtOnce = 32 / kChunks,
                       kPasses = kPieceSlots / kRowsAtOnce;

  // A producer thread's rows lie apart, but its slots side by side: one load reads their neighbours.
  __device__ static int slot_of(int row) {
    return row / kPieceSlots * kPieceSlots + row % kRowsAtOnce * kPasses + row % kPieceSlots / kRowsAtOnce;
  }
};

// What a stage holds. Consumers that read it need no schedule of their own, and skip single pieces.
struct alignas(8) StageHeader {
  int32_t tile;       // negative after the last
  uint8_t groups[4];  // for each piece, a bit for each group in which it has any neighbour
};

// What lies in shared memory after the stages.
template <int N>
struct Control {
  Affine<N> affine;
  int32_t neighbors[kStepsAhead][kMaxGroups][kTileSlots];
  Ring::Barriers barriers;
  StageHeader headers[kMaxRingStages];
};

// With kHeaders, the rows of a piece without neighbours stay unwritten. Else they are zeros, if its group has
// any.
template <typename L, bool kHeaders>
__device__ void produce(const ConvArgs& args, const TileScheduler& scheduler, const ForwardPlan& plan,
                        Ring ring, Control<L::N>& control, int pitch_bytes) {
  static_assert(sizeof control == control_bytes(L::N));
  struct alignas(4 * L::kPasses) Rows {
    int of[L::kPasses];
  };
  constexpr int kWeightRowsAtOnce = kWarpgroup / L::kChunks, kFeatureCopies = kMaxGroups * L::kPasses;
  const Table& table = args.table;
  const int chunk = threadIdx.x % L::kChunks, weight_row = threadIdx.x / L::kChunks;
  const int row = warp_index() * kPieceSlots + lane_index() / L::kChunks, slot = weight_row * L::kPasses;
  const int first_channel = scheduler.column() * L::N + channel_of_column(weight_row);
  const char* weights = static_cast<const char*>(args.weight.data) +
                        int64_t{first_channel} * table.offsets * L::kParts * pitch_bytes;

  OffsetIterator offsets(table, scheduler);
  // The neighbours pass through shared memory, where several steps' can be under way. A warp copies its own.
  const auto look_ahead = [&](int place) {
    const TileOffset step = offsets.next();
    const int group = lane_index() / 4, four = warp_index() * kPieceSlots + threadIdx.x % 4 * 4;
    if (table.neighbors && step.groups >> group & 1) {
      copy_or_zero(
          shared_address(&control.neighbors[place][group][four]),
          neighbors_at(table, step.offset, scheduler.first_slot(step.tile) + group * kTileSlots + four),
          true);
    }
    commit_copies();
    return step;
  };
  const auto announce = [&](int tile, uint32_t groups) {
    if (threadIdx.x == 0) control.headers[ring.index()].tile = tile;
    if (lane_index() == 0) control.headers[ring.index()].groups[warp_index()] = groups;
    ring.pass_stored();
  };
  TileOffset steps[kStepsAhead];
#pragma unroll
  for (int i = 0; i < kStepsAhead; ++i) steps[i] = look_ahead(i);

  for (int place = 0; steps[0].tile >= 0; place = (place + 1) % kStepsAhead) {
    const TileOffset step = steps[0];
    await_copies<kStepsAhead - 1>();
    __syncwarp();
    Rows rows[kMaxGroups];
#pragma unroll
    for (int group = 0; group < kMaxGroups; ++group) {
      rows[group] = *reinterpret_cast<const Rows*>(&control.neighbors[place][group][slot]);
    }
    if (!table.neighbors) {
#pragma unroll
      for (int i = 0; i < kMaxGroups * L::kPasses; ++i) {
        const int group = i / L::kPasses, pass = i % L::kPasses;
        rows[group].of[pass] =
            own_row(table, scheduler.first_slot(step.tile) + group * kTileSlots + slot + pass);
      }
    }
    uint32_t groups = step.groups;
    if constexpr (kHeaders) {
      uint32_t present = 0;
#pragma unroll
      for (int group = 0; group < kMaxGroups; ++group) {
        int all = -1;
        for (const int input : rows[group].of) all &= input;
        present |= (all >= 0) << group;
      }
      groups &= or_over_warp(present);
    }
#pragma unroll 1
    for (int done = 0; done < pitch_bytes; done += L::kKBytes) {
      const int byte = done + 16 * chunk;
      CopyBatch<L::kSlabs*(kFeatureCopies + L::kWeightRows / kWeightRowsAtOnce)> batch;
      const auto copy = [&](int i, uint32_t to, const char* from, bool exists, bool wanted) {
#pragma unroll
        for (int slab = 0; slab < L::kSlabs; ++slab) {
          batch.set(i * L::kSlabs + slab, ring.stage() + to + slab * (plan.stage_bytes / L::kSlabs),
                    from + slab * L::kRowBytes, exists && (L::kSlabs > 1 || byte < pitch_bytes), wanted);
        }
      };
      ring.await_empty();
#pragma unroll
      for (int group = 0; group < kMaxGroups; ++group) {
        if (kCopiesAreAsynchronous && !(groups >> group & 1)) continue;
#pragma unroll
        for (int pass = 0; pass < L::kPasses; ++pass) {
          // The swizzle repeats every eight rows.
          const int input = rows[group].of[pass], down = pass * L::kRowsAtOnce;
          copy(group * L::kPasses + pass,
               swizzled<L::kRowBytes>(row + down % 8, chunk) +
                   (L::kWeightRows + group * kTileSlots + down / 8 * 8) * L::kRowBytes,
               row_address(static_cast<const char*>(args.features) + byte, input, pitch_bytes), input >= 0,
               groups >> group & 1);
        }
      }
#pragma unroll
      for (int down = 0; down < L::kWeightRows; down += kWeightRowsAtOnce) {
        const int ahead = channel_of_column(down % L::N), part = down / L::N;
        copy(kFeatureCopies + down / kWeightRowsAtOnce,
             swizzled<L::kRowBytes>(weight_row, chunk) + down * L::kRowBytes,
             row_address(weights + byte, (ahead * table.offsets + step.offset) * L::kParts + part,
                         pitch_bytes),
             first_channel + ahead < args.out_channels, true);
      }
      batch.finish();
      if constexpr (kHeaders) announce(step.tile, groups);
      ring.pass_filled();
    }
#pragma unroll
    for (int i = 1; i < kStepsAhead; ++i) steps[i - 1] = steps[i];
    __syncwarp();
    steps[kStepsAhead - 1] = look_ahead(place);
  }
  if constexpr (kHeaders) {
    ring.await_empty();
    announce(-1, 0);
    ring.pass_filled();
  }
  await_copies<0>();
}

// For all of a block's consumers, before their first tile.
template <int N>
__device__ void prepare_epilogue(const ConvArgs& args, const TileScheduler& scheduler, Affine<N>& affine) {
  affine.fill(args, scheduler.column() * N, threadIdx.x - kWarpgroup, blockDim.x - kWarpgroup);
  asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x - kWarpgroup) : "memory");
}

// Launches a kernel of a producer, and of `group_threads` consumers for each group.
template <typename Kernel>
void start_forward(Kernel kernel, int group_threads, const ConvArgs& args, const ForwardPlan& plan,
                   const Launch& launch) {
  const TileScheduler scheduler = TileScheduler::of(args, plan.groups, plan.n, plan.most_blocks);
  const Grid grid{dim3(scheduler.blocks()), dim3(kWarpgroup + plan.groups * group_threads),
                  plan.stages * plan.stage_bytes + control_bytes(plan.n), true};
  start(kernel, grid, launch, args, scheduler, plan);
}

}  // namespace sparsepool
