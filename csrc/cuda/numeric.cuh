// The three floating-point types on the GPU: choosing one at run time, and moving them as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "interface/types.h"

namespace sparsepool {

using bfloat16 = __nv_bfloat16;

// Calls `body` with a value of the type that `dtype` names.
template <typename Body>
void with_type(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float16) return body(half{});
  return body(bfloat16{});
}

// Calls `body` with `value` as a compile-time constant. It must be one of kValues.
template <int... kValues, typename Body>
void with_constant(int value, Body&& body) {
  ((value == kValues ? body(std::integral_constant<int, kValues>{}) : void()), ...);
}

__device__ __forceinline__ float read(const Floats& from, int64_t i) {
  if (from.dtype == DType::float32) return static_cast<const float*>(from.data)[i];
  if (from.dtype == DType::float16) return static_cast<const half*>(from.data)[i];
  return static_cast<const bfloat16*>(from.data)[i];
}

__device__ __forceinline__ void write(const Floats& to, int64_t i, float value) {
  if (to.dtype == DType::float32) static_cast<float*>(to.data)[i] = value;
  if (to.dtype == DType::float16) static_cast<half*>(to.data)[i] = value;
  if (to.dtype == DType::bfloat16) static_cast<bfloat16*>(to.data)[i] = value;
}

// Unlike fmaxf, it lets a NaN in `a` through.
__device__ __forceinline__ float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a <= b ? b : a;
#endif
}

// N neighbouring values, moved by the widest instructions that their size allows.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  __device__ __forceinline__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  __device__ __forceinline__ static Pack of(const float (&floats)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values[i] = floats[i];
    return pack;
  }

  // For rows that may be ragged or unaligned: `whole` says that they are neither, else only the first `count`
  // values exist. The rest load as 0.
  __device__ __forceinline__ static Pack load(const T* from, bool whole, int count) {
    if (whole) return load(from);
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.values[i] = i < count ? from[i] : T(0.f);
    return pack;
  }

  __device__ __forceinline__ void store(T* to, bool whole, int count) const {
    if (whole) return store(to);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) to[i] = values[i];
    }
  }
};

template <typename... Pointers>
HOST_DEVICE bool aligned_to_16(const Pointers*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

}  // namespace sparsepool
