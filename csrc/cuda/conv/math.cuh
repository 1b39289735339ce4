// The ways to multiply, and how a choice among them becomes a template argument.
#pragma once

#include <type_traits>

#include "cuda/numeric.cuh"

namespace sparsepool {

enum class Unit {
  tensor_cores,  // float32 is rounded to TF32
  split_tf32,    // three TF32 products, which together are as exact as one of float32
  fma,           // plain float32
};

template <typename Stored, Unit kChosen>
struct Math {
  using T = Stored;
  static constexpr Unit kUnit = kChosen;
  static constexpr int kWeightParts = kUnit == Unit::split_tf32 ? 2 : 1;

  // The host never launches the others, so their kernels are left empty. The tensor cores of sm_75 have
  // float16 alone, and no later card multiplies bfloat16 without them.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  static constexpr bool kCompiled = kUnit == Unit::fma || std::is_same_v<T, half>;
#else
  static constexpr bool kCompiled = kUnit != Unit::fma || std::is_same_v<T, float>;
#endif
};

template <typename Body>
void with_math(DType dtype, Unit unit, Body&& body) {
  if (dtype == DType::float16) return body(Math<half, Unit::tensor_cores>{});
  if (dtype == DType::bfloat16) {
    return unit == Unit::fma ? body(Math<bfloat16, Unit::fma>{}) : body(Math<bfloat16, Unit::tensor_cores>{});
  }
  if (unit == Unit::fma) return body(Math<float, Unit::fma>{});
  if (unit == Unit::split_tf32) return body(Math<float, Unit::split_tf32>{});
  return body(Math<float, Unit::tensor_cores>{});
}

// The tensor cores ignore the last 13 bits of a float32, which would bias every product towards 0. Half of
// their range, added first, makes that a rounding to nearest.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
  return fabsf(__uint_as_float(bits)) < INFINITY ? bits + 0x1000 : bits;
}

// x = big + small, where big is x rounded to TF32. An infinity or NaN goes into `small`, and leaves a `big`
// of about 1 with its sign: as `big`, it would meet the other factor's `small`, which may be 0 or of the
// wrong sign, and give NaN. So do the last few finite values, which would round to infinity.
struct Tf32Parts {
  uint32_t big, small;
};
__device__ __forceinline__ Tf32Parts split_into_tf32(uint32_t bits) {
  const float x = __uint_as_float(bits);
  const uint32_t big =
      fabsf(x) < __uint_as_float(0x7f7ff000) ? (bits + 0x1000) & 0xffffe000 : bits & 0xbfffe000;
  return {big, __float_as_uint(x - __uint_as_float(big))};
}

}  // namespace sparsepool
