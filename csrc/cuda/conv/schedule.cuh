// Which tiles a block computes, and which offsets each of them needs.
#pragma once

#include "cuda/conv/heuristics.cuh"
#include "cuda/copy.cuh"

namespace sparsepool {

// A tile is `groups` times 64 slots. Its output channels are cut into columns, each for another block.
struct TileScheduler {
  int groups;
  int tiles;
  int columns;
  int blocks_per_column;
  uint32_t turns;  // a bit at each multiple of the count of splits

  static TileScheduler of(const ConvArgs& args, const ForwardPlan& plan) {
    const int tiles = ceil_div(args.table.slots, plan.groups * kTileSlots),
              columns = ceil_div(args.out_channels, plan.n);
    uint32_t turns = 0;
    for (int bit = 0; bit < 32; bit += plan.splits) turns |= 1u << bit;
    return {plan.groups, tiles, columns, std::clamp(plan.most_blocks / columns, 1, tiles), turns};
  }
  int blocks() const { return blocks_per_column * columns; }

  // The blocks along y take turns at a tile's offsets; see cluster.cuh.
  __device__ bool is_split() const { return gridDim.y > 1; }
  __device__ bool takes(int turn) const { return turns << blockIdx.y >> turn & 1; }

  __device__ int column() const { return blockIdx.x % columns; }
  // Backwards, since the last tiles use the most offsets and should not be left to the end.
  __device__ int first_tile() const { return tiles - 1 - blockIdx.x / columns; }
  // Tiles are sorted by how many offsets they use. Persistent blocks take them in snake order, which balances
  // the load without an atomic counter.
  __device__ int tile_after(int tile) const {
    const int waiting = blocks_per_column - 1 - uint32_t(tiles - 1 - tile) % blocks_per_column;
    return tile - 2 * waiting - 1;
  }
  __device__ uint32_t first_slot(uint32_t tile) const { return tile * groups * kTileSlots; }
};

// One step of the main loop.
struct TileOffset {
  int tile;  // negative after the last step
  int offset;
  uint32_t groups;  // a bit for each of the tile's groups that uses the offset
};

// Walks a block's steps. Whole warps call it: lane g keeps the masks of group g, and reads one word ahead.
class OffsetIterator {
 public:
  __device__ OffsetIterator(const Table& table, const TileScheduler& scheduler)
      : table_(table), scheduler_(scheduler), next_tile_(scheduler.first_tile()) {
    fetch();
  }

  __device__ TileOffset next() {
    while (!left_) {
      if (next_tile_ < 0) return {-1, 0, 0};
      tile_ = next_tile_, first_offset_ = next_offset_, mask_ = next_mask_;
      if ((next_offset_ += 32) >= table_.offsets) next_offset_ = 0, next_tile_ = scheduler_.tile_after(tile_);
      fetch();
      left_ = or_over_warp(mask_);
      if (scheduler_.is_split())
        left_ &= __ballot_sync(kAllLanes, scheduler_.takes(count_before_lane(left_)));
    }
    const int bit = __ffs(left_) - 1;
    left_ &= left_ - 1;
    return {tile_, first_offset_ + bit, __ballot_sync(kAllLanes, mask_ >> bit & 1)};
  }

  // Whether the last step that it gave is one of its tile's last two.
  __device__ bool ends_soon() const { return __popc(left_) < 2; }

 private:
  __device__ void fetch() {
    const uint32_t lane = threadIdx.x % 32, group = next_tile_ * scheduler_.groups + lane;
    const bool exists =
        next_tile_ >= 0 && lane < scheduler_.groups && group * kTileSlots < uint32_t(table_.slots);
    const uint32_t* word =
        table_.used + uint64_t{uint32_t(next_offset_) / 32} * (uint32_t(table_.pitch) / kTileSlots);
    const uint32_t all = ~0u >> max(next_offset_ + 32 - table_.offsets, 0);
    next_mask_ = load_or(exists && table_.used, word + group, exists ? all : 0);
  }

  const Table& table_;
  const TileScheduler& scheduler_;
  int tile_ = 0, first_offset_ = 0, next_tile_, next_offset_ = 0;
  uint32_t mask_ = 0, next_mask_, left_ = 0;
};

__device__ __forceinline__ const int32_t* neighbors_at(const Table& table, uint32_t offset, uint32_t slot) {
  return table.neighbors + (uint64_t{offset} * uint32_t(table.pitch) + slot);
}

// What a table without `neighbors`, or without `rows`, stands for.
__device__ __forceinline__ int own_row(const Table& table, uint32_t slot) {
  return slot < uint32_t(table.slots) ? int(slot) : -1;
}

__device__ __forceinline__ int output_row(const Table& table, uint32_t slot) {
  return load_or(table.rows && slot < uint32_t(table.slots), table.rows + slot, own_row(table, slot));
}

}  // namespace sparsepool
