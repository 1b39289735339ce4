// The three floating-point types on the CPU: choosing one at run time, and converting to and from float.
#pragma once

#include <cstring>

#include "interface/types.h"

namespace sparsepool {

template <typename To, typename From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Conversions round to nearest even. They have no branches, so loops over them vectorise.
struct half {
  uint16_t bits;

  half() = default;
  half(float value) {
    const uint32_t all = bit_cast<uint32_t>(value), size = all & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Floats near 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - (126u << 23);
    const uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = (all >> 16 & 0x8000) | (size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal);
  }
  operator float() const {
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int>(size) * 0x1p-24f);
    return bit_cast<float>((bits & 0x8000u) << 16 | (size < 0x400 ? subnormal : normal));
  }
};

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  bfloat16(float value) {
    const uint32_t all = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls `body` with a value of the type that `dtype` names.
template <typename Body>
void with_type(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float16) return body(half{});
  return body(bfloat16{});
}

inline float read(const Floats& from, int64_t i) {
  float value = 0;
  with_type(from.dtype, [&](auto zero) { value = static_cast<const decltype(zero)*>(from.data)[i]; });
  return value;
}

inline void write(const Floats& to, int64_t i, float value) {
  with_type(to.dtype, [&](auto zero) { static_cast<decltype(zero)*>(to.data)[i] = value; });
}

}  // namespace sparsepool
