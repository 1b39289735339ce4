// A grid whose blocks all run at once and wait for each other, so that a whole sort is a single launch.
// A scan's tables need some twenty sorts, and a launch costs the host more than a pass costs the GPU.
#pragma once

#include <cooperative_groups.h>

#include "cuda/launch.cuh"

namespace sparsepool {

constexpr int kCooperativeThreads = 1024, kCooperativeWarps = kCooperativeThreads / 32;

// A block for each `items_per_block`, but no more than can run together.
inline Grid cooperative_grid_for(int64_t items, int items_per_block, const Launch& launch) {
  Grid grid{dim3(std::clamp<int64_t>(ceil_div(items, items_per_block), 1, gpu_of(launch).multiprocessors)),
            kCooperativeThreads};
  grid.cooperative = true;
  return grid;
}

__device__ __forceinline__ void sync_grid() { cooperative_groups::this_grid().sync(); }

// The run of items that falls to this warp. The runs follow each other as the warps do.
struct WarpRun {
  uint32_t begin, end;

  __device__ WarpRun(uint32_t items, uint32_t multiple) {
    const uint32_t length = round_up(ceil_div(items, gridDim.x * kCooperativeWarps), multiple);
    begin = min((blockIdx.x * kCooperativeWarps + warp_index()) * length, items);
    end = min(begin + length, items);
  }
};

// The sum of `count` over all earlier warps of the grid. `totals` has room for a number from each block.
__device__ inline int64_t sum_before_warp(int64_t count, int64_t* totals) {
  __shared__ int64_t counts[kCooperativeWarps];
  const auto over_lanes = [](int64_t sum) {
    for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    return sum;
  };
  if (lane_index() == 0) counts[warp_index()] = count;
  __syncthreads();
  const int64_t total = over_lanes(counts[lane_index()]);
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
  sync_grid();
  int64_t sum = lane_index() < warp_index() ? counts[lane_index()] : 0;
  for (int block = lane_index(); block < blockIdx.x; block += 32) sum += totals[block];
  return over_lanes(sum);
}

}  // namespace sparsepool
