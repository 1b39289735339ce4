// Counting and adding over the 32 lanes of a warp, in a block of one dimension.
#pragma once

#include <cstdint>

namespace sparsepool {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

// Reductions of 32-bit integers, whose result every lane gets. Before sm_80 they take five shuffles.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define DEFINE_REDUCTION(name, instruction, combined) \
  template <typename T>                               \
  __device__ __forceinline__ T name(T a) {            \
    return instruction(kAllLanes, a);                 \
  }
#else
#define DEFINE_REDUCTION(name, instruction, combined)   \
  template <typename T>                                 \
  __device__ __forceinline__ T name(T a) {              \
    for (int lanes = 16; lanes > 0; lanes /= 2) {       \
      const T b = __shfl_xor_sync(kAllLanes, a, lanes); \
      a = combined;                                     \
    }                                                   \
    return a;                                           \
  }
#endif
DEFINE_REDUCTION(sum_over_warp, __reduce_add_sync, a + b)
DEFINE_REDUCTION(or_over_warp, __reduce_or_sync, a | b)
DEFINE_REDUCTION(min_over_warp, __reduce_min_sync, min(a, b))
DEFINE_REDUCTION(max_over_warp, __reduce_max_sync, max(a, b))
#undef DEFINE_REDUCTION

// The value itself. The compiler cannot see that, and so keeps it where it would work it out again and again.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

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
