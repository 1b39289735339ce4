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
  static constexpr int kElementBytes = sizeof(typename M::T);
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
  static constexpr uint32_t kEndsSoon = 1 << kMaxGroups;  // in `groups`: the tile has a step or two left

  int32_t tile;       // negative after the last
  uint8_t groups[4];  // for each piece, a bit for each group in which it has any neighbour
};

// What lies in shared memory after the stages.
template <int N>
struct Control {
  Affine<N> affine;
  int32_t neighbors[kStepsAhead][kMaxGroups][kTileSlots];
  int32_t outputs[kMaxGroups * kTileSlots];  // for wgmma: the row of each of the tile's slots
  Ring::Barriers barriers;
  StageHeader headers[kMaxRingStages];
};

struct NoMap {};  // in the place of a WeightMap

// What a producer thread copies into a stage: 16 bytes of some input rows, and of some of the weights' rows.
// The count of a producer's instructions can set the pace, so no branch lies between the copies.
template <typename L, int kGroups>
class Gather {
 public:
  struct alignas(4 * L::kPasses) Rows {
    int of[L::kPasses];
  };

  __device__ Gather(const ConvArgs& args, const TileScheduler& scheduler, int pitch_bytes)
      : args_(args),
        pitch_bytes_(pitch_bytes),
        first_channel_(scheduler.column() * L::N + channel_of_column(weight_row())),
        weights_place_(kept(swizzled<L::kRowBytes>(weight_row(), chunk()))),
        features_place_(
            kept(swizzled<L::kRowBytes>(warp_index() * kPieceSlots + lane_index() / L::kChunks, chunk()))) {}

  // Of the thread's slots in each group.
  __device__ static int first_slot() { return weight_row() * L::kPasses; }

  // Fills the ring's next stage from `done` bytes into the rows. Other groups than `groups` stay unwritten.
  template <typename Map>
  __device__ void fill(const Ring& ring, uint32_t slab_bytes, const Rows (&rows)[kGroups], int offset,
                       int done, uint32_t groups, const Map& map) const {
    const int byte = done + 16 * chunk();
    const bool is_inside = L::kSlabs > 1 || byte < pitch_bytes_;
    const int tail_bytes = args_.tail.pitch * L::kElementBytes, head_bytes = pitch_bytes_ - tail_bytes;
    const bool in_tail = byte >= head_bytes;
    const char* features = static_cast<const char*>(in_tail ? args_.tail.features : args_.features) +
                           uint32_t(in_tail ? byte - head_bytes : byte);
    const int row_bytes = in_tail ? tail_bytes : head_bytes;
    ring.await_empty();

    CopyBatch<L::kSlabs*(kFeatureCopies + kWeightCopies)> batch;
    const auto copy = [&](int i, uint32_t place, int row, const char* source, bool exists, bool wanted) {
#pragma unroll
      for (int slab = 0; slab < L::kSlabs; ++slab) {
        batch.set(i * L::kSlabs + slab, ring.stage() + slab * slab_bytes + place + row * L::kRowBytes,
                  source + slab * L::kRowBytes, exists && is_inside, wanted);
      }
    };
#pragma unroll
    for (int i = 0; i < kFeatureCopies; ++i) {
      // The swizzle repeats every eight rows.
      const int group = i / L::kPasses, pass = i % L::kPasses, down = pass * L::kRowsAtOnce;
      const int input = rows[group].of[pass];
      copy(i, features_place_ ^ swizzled<L::kRowBytes>(down % 8, 0),
           L::kWeightRows + group * kTileSlots + down / 8 * 8, row_address(features, input, row_bytes),
           input >= 0, groups >> group & 1);
    }
    if constexpr (!std::is_same_v<Map, NoMap>) {
      if (map.exists) {
        const int start = offset * L::kParts * pitch_bytes_ + done;
        if (threadIdx.x == 0) map.template copy<L>(ring, slab_bytes, first_channel_, start, pitch_bytes_);
        return;
      }
    }
    const char* weights = static_cast<const char*>(args_.weight.data) + byte;
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      const int down = i * kWeightRowsAtOnce, channel = first_channel_ + channel_of_column(down % L::N);
      const int row = (channel * args_.table.offsets + offset) * L::kParts + down / L::N;
      copy(kFeatureCopies + i, weights_place_, down, row_address(weights, row, pitch_bytes_),
           channel < args_.out_channels, true);
    }
    batch.finish();
  }

 private:
  static constexpr int kWeightRowsAtOnce = kWarpgroup / L::kChunks, kFeatureCopies = kGroups * L::kPasses,
                       kWeightCopies = L::kWeightRows / kWeightRowsAtOnce;

  __device__ static int chunk() { return threadIdx.x % L::kChunks; }
  __device__ static int weight_row() { return threadIdx.x / L::kChunks; }

  const ConvArgs& args_;
  int pitch_bytes_, first_channel_;
  uint32_t weights_place_, features_place_;  // of the thread's first copies in a slab
};

// For tiles of up to kGroups. With kHeaders, the rows of a piece without neighbours stay unwritten. Else they
// are zeros, if its group has any.
template <typename L, int kGroups, bool kHeaders, typename Map = NoMap>
__device__ void produce(const ConvArgs& args, const TileScheduler& scheduler, const ForwardPlan& plan,
                        Ring ring, Control<L::N>& control, int pitch_bytes, const Map& map = {}) {
  static_assert(sizeof control == control_bytes(L::N));
  using Rows = typename Gather<L, kGroups>::Rows;
  const Table& table = args.table;
  const Gather<L, kGroups> gather(args, scheduler, pitch_bytes);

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

  for (uint32_t place = 0; steps[0].tile >= 0; place = (place + 1) % kStepsAhead) {
    const TileOffset step = steps[0];
    await_copies<kStepsAhead - 1>();
    __syncwarp();
    Rows rows[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      rows[group] = *reinterpret_cast<const Rows*>(&control.neighbors[place][group][gather.first_slot()]);
    }
    if (!table.neighbors) {
#pragma unroll
      for (int i = 0; i < kGroups * L::kPasses; ++i) {
        const int group = i / L::kPasses, pass = i % L::kPasses;
        rows[group].of[pass] =
            own_row(table, scheduler.first_slot(step.tile) + group * kTileSlots + gather.first_slot() + pass);
      }
    }
    uint32_t groups = step.groups;
    if constexpr (kHeaders) {
      uint32_t present = 0;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        int all = -1;
        for (const int input : rows[group].of) all &= input;
        present |= (all >= 0) << group;
      }
      groups &= or_over_warp(present);
    }
#pragma unroll 1
    for (int done = 0; done < pitch_bytes; done += L::kKBytes) {
      gather.fill(ring, plan.stage_bytes / L::kSlabs, rows, step.offset, done, groups, map);
      if constexpr (kHeaders)
        announce(step.tile, groups | (steps[2].tile != step.tile) * StageHeader::kEndsSoon);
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
  sync_consumers();
}

// Launches a kernel of a producer, and of `group_threads` consumers for each group.
template <typename Kernel, typename... More>
void start_forward(Kernel kernel, int group_threads, const ConvArgs& args, const ForwardPlan& plan,
                   const Launch& launch, const More&... more) {
  const TileScheduler scheduler = TileScheduler::of(args, plan);
  Grid grid{dim3(scheduler.blocks(), plan.splits), dim3(kWarpgroup + plan.groups * group_threads),
            plan.stages * plan.stage_bytes + control_bytes(plan.n), true};
  grid.clustered = plan.splits > 1;
  start(kernel, grid, launch, args, scheduler, plan, more...);
}

}  // namespace sparsepool
