// Moving values 16 bytes at a time, where their count and alignment allow it.
#pragma once

#include <type_traits>

#include "cuda/numeric.cuh"
#include "cuda/warp.cuh"

namespace sparsepool {

// Calls body(T{}, width) with the widest of 16 bytes, 4 values and 1 value that divides the rows.
template <typename Body>
void with_packs(DType dtype, int64_t channels, bool aligned, Body&& body) {
  with_type(dtype, [&](auto zero) {
    constexpr int kWidest = 16 / sizeof(zero);
    if (aligned && channels % kWidest == 0) return body(zero, std::integral_constant<int, kWidest>{});
    if (aligned && channels % 4 == 0) return body(zero, std::integral_constant<int, 4>{});
    return body(zero, std::integral_constant<int, 1>{});
  });
}

// A warp writes `count` values, at most kMost: whole packs, then the loose values before and after them.
// `from` and `to` lie equally far past a 16-byte boundary.
template <int kMost, typename T>
__device__ __forceinline__ void write_stretch(const T* from, int count, T* to) {
  constexpr int N = 16 / sizeof(T);
  const int lane = lane_index();
  const int head = min(static_cast<int>(-reinterpret_cast<uintptr_t>(to) / sizeof(T) % N), count);
  const int tail = head + ((count - head) & -N);
#pragma unroll
  for (int round = 0; round < kMost / N; round += 32) {
    const int at = head + (round + lane) * N;
    if (at < tail) *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
  }
  const int loose = lane < head ? lane : tail + lane - head;
  if (loose < count) to[loose] = from[loose];
}

}  // namespace sparsepool
