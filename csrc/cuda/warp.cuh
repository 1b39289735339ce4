// Counting and adding over the 32 lanes of a warp, in a block of one dimension.
#pragma once

#include <cstdint>

namespace sparsepool {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

// How many of a vote's `lanes` come before this one.
__device__ __forceinline__ int count_before_lane(uint32_t lanes) {
  return __popc(lanes & ((1u << lane_index()) - 1));
}

// The sum of `value` over this lane and all before it.
__device__ __forceinline__ uint32_t sum_up_to_lane(uint32_t value) {
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, lanes);
    if (lane_index() >= lanes) value += earlier;
  }
  return value;
}

}  // namespace sparsepool
