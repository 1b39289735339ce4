// The warp-wide matrix instruction, mma.sync, and the loads that feed it.
#pragma once

#include "cuda/conv/math.cuh"

namespace sparsepool {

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

// A thread's part of 16 rows by 32 bytes of an operand.
struct Fragment {
  uint32_t bits[4];
  uint32_t small[4];  // only for split TF32

  // From stored values to what the tensor cores take. Weights have had this done when they were packed.
  template <typename M>
  __device__ __forceinline__ void convert() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (M::kUnit == Unit::split_tf32) {
        const Tf32Parts parts = split_into_tf32(bits[i]);
        bits[i] = parts.big, small[i] = parts.small;
      } else if constexpr (std::is_same_v<typename M::T, float>) {
        bits[i] = round_to_tf32(bits[i]);
      }
    }
  }
};

// sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]^T
template <typename T>
__device__ __forceinline__ void mma(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
#define MMA(shape, type)                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type      \
      ".f32 "                                                      \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, half>) MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, bfloat16>) MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) MMA("m16n8k8", "tf32");
#undef MMA
#else
  // The instruction of sm_75 is half as deep, and takes the same registers.
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
  }
#endif
}

// sums[16 x 8] += a * b^T, for one half of `b`.
template <typename M>
__device__ __forceinline__ void multiply_add(float* sums, const Fragment& a, const Fragment& b,
                                             int half_of_b) {
  using T = typename M::T;
  if constexpr (M::kUnit == Unit::split_tf32) {
    // The tensor cores cut their sums short. Over a long sum that would cost more than the split gains, so
    // they start from 0 each time, and float32 adds the result.
    float product[4] = {};
    mma<T>(product, a.small, b.bits + 2 * half_of_b);
    mma<T>(product, a.bits, b.small + 2 * half_of_b);
    mma<T>(product, a.bits, b.bits + 2 * half_of_b);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += product[i];
  } else {
    mma<T>(sums, a.bits, b.bits + 2 * half_of_b);
  }
}

// sums[16 x 16] += a * b^T, as two matrices of 8 columns.
template <typename M>
__device__ __forceinline__ void multiply_add(float* sums, const Fragment& a, const Fragment& b) {
  multiply_add<M>(sums, a, b, 0), multiply_add<M>(sums + 4, a, b, 1);
}

}  // namespace sparsepool
