// Powers and logarithms to base 2, good to a few roundings of a float, with subnormal numbers taken as 0.
//
// They work on a Real, so that one formula serves both backends: a GPU thread's float, or a CPU's vector.
#pragma once

#include <cmath>

#include "interface/types.h"

#ifndef __CUDACC__
#include "cpu/vector.h"
#endif

namespace sparsepool {

constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.693147181f;

#ifdef __CUDACC__
using Real = float;
#else
using Real = Vector;
#endif

HOST_DEVICE Real fast_reciprocal(Real x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.f / x;
#endif
}

// log(1 + x) for x from -0.5 to 1, accurate however small x is: the series of 2 atanh(x / (2 + x)).
HOST_DEVICE Real fast_log1p(Real x) {
  const Real s = x * fast_reciprocal(2.f + x), q = s * s;
  const Real tail = 2.f / 7 + q * (2.f / 9 + q * (2.f / 11 + q * (2.f / 13)));
  return s * (2.f + q * (2.f / 3 + q * (2.f / 5 + q * tail)));
}

HOST_DEVICE Real fast_exp2(Real x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
#elif !defined(__CUDACC__)
  x = x < -127.f ? -127.f : x;
  x = x > 128.f ? 128.f : x;
  // Floats of this size are whole numbers, so the addition rounds x and leaves its exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Real rounded = x + kRounder, r = (x - (rounded - kRounder)) * kLn2;
  const Real tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  x = (1.f + r * (1.f + r * (1.f / 2 + r * tail))) * bit_cast<Real>((bit_cast<Mask>(rounded) & 0xff) << 23);
#endif
  return x;
}

HOST_DEVICE Real fast_log2(Real x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
#elif !defined(__CUDACC__)
  constexpr int32_t kThreeQuarters = 0x3f400000;  // the least mantissa, as bits
  const Mask above = (bit_cast<Mask>(x) & 0x7fffffff) - kThreeQuarters;
  const Real mantissa = bit_cast<Real>((above & 0x7fffff) + kThreeQuarters);
  const Real usual = __builtin_convertvector(above >> 23, Real) + kLog2E * fast_log1p(mantissa - 1.f);
  const Real special = x < 0.f ? NAN : x < 1.f ? -INFINITY : x;
  x = (x >= 0x1p-126f) & (x < INFINITY) ? usual : special;
#endif
  return x;
}

HOST_DEVICE Real fast_exp(Real x) { return fast_exp2(x * kLog2E); }

}  // namespace sparsepool
