// Powers and logarithms to base 2, good to a few roundings of a float, with subnormal numbers taken as 0.
//
// A GPU has one instruction for each. The CPU's have no calls or branches, so loops over them vectorise.
#pragma once

#include <cmath>
#include <cstring>

#include "interface/types.h"

namespace sparsepool {

constexpr float kLog2E = 1.44269504f;
constexpr float kLn2 = 0.693147181f;

HOST_DEVICE int32_t bits_of(float value) {
  int32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HOST_DEVICE float float_of(int32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HOST_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

// log(1 + x) for x from -0.5 to 1, accurate however small x is: the series of 2 atanh(x / (2 + x)).
HOST_DEVICE float fast_log1p(float x) {
  const float s = x * fast_reciprocal(2 + x), q = s * s;
  return s * (2 + q * (2.f / 3 +
                       q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9 + q * (2.f / 11 + q * (2.f / 13)))))));
}

HOST_DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  x = x < -127 ? -127 : x > 128 ? 128 : x;
  // Floats of this size are whole numbers, so the addition rounds x and leaves its exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float rounded = x + kRounder, r = (x - (rounded - kRounder)) * kLn2;
  const float series =
      1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
  return series * float_of((bits_of(rounded) & 0xff) << 23);
#endif
}

HOST_DEVICE float fast_log2(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  const int32_t above = (bits_of(x) & 0x7fffffff) - bits_of(0.75f);
  const float mantissa = float_of((above & 0x7fffff) + bits_of(0.75f));
  const float usual = (above >> 23) + kLog2E * fast_log1p(mantissa - 1);
  const float special = x < 0 ? NAN : x < 1 ? -INFINITY : x;
  return (x >= 0x1p-126f) & (x < INFINITY) ? usual : special;
#endif
}

HOST_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

}  // namespace sparsepool
