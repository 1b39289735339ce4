// The warp-wide matrix instructions of sm_80 and later.
#pragma once

#include <type_traits>

#include "cuda/numeric.cuh"
#include "interface/conv.h"

namespace sparsepool {

// How to multiply: on the tensor cores in one of three types, or in plain float32.
template <typename Stored, bool kOnTensorCores = true>
struct Math {
  using T = Stored;
  static constexpr bool kTensorCores = kOnTensorCores;
};

template <typename Body>
void with_math(DType dtype, const Instructions& instructions, Body&& body) {
  if (dtype == DType::float32 && !instructions.tf32) return body(Math<float, false>{});
  with_type(dtype, [&](auto value) { body(Math<decltype(value)>{}); });
}

// Calls `body` with a width of 32, 64, 96 or 128 as a compile-time constant.
template <typename Body>
void with_tile_width(int width, Body&& body) {
  if (width == 32) return body(std::integral_constant<int, 32>{});
  if (width == 64) return body(std::integral_constant<int, 64>{});
  if (width == 96) return body(std::integral_constant<int, 96>{});
  return body(std::integral_constant<int, 128>{});
}

// The narrowest of those widths that needs no more tiles than the widest.
inline int tile_width_for(int channels) { return round_up(ceil_div(channels, ceil_div(channels, 128)), 32); }

// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

__device__ __forceinline__ void load_transposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row));
}

// The tensor cores would cut a float32 short, which biases every product towards 0.
template <typename T>
__device__ __forceinline__ void round_operands(uint32_t (&operands)[4]) {
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& bits : operands) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
}

// sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]^T
template <typename T>
__device__ __forceinline__ void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 "                                                      \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, bfloat16>) MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) MMA("m16n8k8", "tf32");
#undef MMA
}

}  // namespace sparsepool
