// The widest vector of floats that this build's instruction set has.
#pragma once

#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/numeric.h"

namespace sparsepool {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectorRegisters = 32;
constexpr __mmask16 kAllLanes = 0xffff;  // GCC 12 warns about its own intrinsics that take no mask.
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectorRegisters = 32;
#else
constexpr int kLanes = 4, kVectorRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Mask = int32_t __attribute__((vector_size(sizeof(Vector))));  // each lane is 0 or all ones

// Values move through vector types alone. As structs, GCC moves them through the stack, 16 bytes at a time.
using Shorts = uint16_t __attribute__((vector_size(sizeof(Vector) / 2)));  // a vector of half or bfloat16
using Words = uint32_t __attribute__((vector_size(sizeof(Vector))));

inline Vector widen(Shorts values, half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(values));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(values));
#else
  Vector vector;
  for (int lane = 0; lane < kLanes; ++lane) vector[lane] = bit_cast<half, uint16_t>(values[lane]);
  return vector;
#endif
}

inline Shorts narrow(Vector vector, half) {
#if defined(__AVX512F__)
  return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(kAllLanes, vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#else
  Shorts values;
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = half(vector[lane]).bits;
  return values;
#endif
}

inline Vector widen(Shorts values, bfloat16) {
#if defined(__AVX512F__)
  const auto words = bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(values)));
#elif defined(__AVX2__)
  const auto words = bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(values)));
#else
  const auto words = __builtin_convertvector(values, Words);
#endif
  return bit_cast<Vector>(words << 16);
}

inline Shorts narrow(Vector vector, bfloat16) {
  const Words all = bit_cast<Words>(vector), rounded = (all + 0x7fff + (all >> 16 & 1)) >> 16;
  return __builtin_convertvector(vector != vector ? 0x7fc0u : rounded, Shorts);
}

// Lanes past `lanes` are 0.
template <typename T>
Vector load(const T* from, int lanes = kLanes) {
  std::conditional_t<std::is_same_v<T, float>, Vector, Shorts> values{};
  std::memcpy(&values, from, lanes * sizeof(T));
  if constexpr (std::is_same_v<T, float>) {
    return values;
  } else {
    return widen(values, T{});
  }
}

template <typename T>
void store(T* to, Vector vector, int lanes = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(to, &vector, lanes * sizeof(T));
  } else {
    const Shorts values = narrow(vector, T{});
    std::memcpy(static_cast<void*>(to), &values, lanes * sizeof(T));
  }
}

// Calls body(start, lanes) on each vector of `count` values. Only the last can have fewer than kLanes, so
// with `body` inlined the others come to whole loads and stores.
template <typename Body>
__attribute__((always_inline, flatten)) inline void for_each_vector(int count, Body&& body) {
  int start = 0;
  for (; start + kLanes <= count; start += kLanes) body(start, kLanes);
  if (start < count) body(start, count - start);
}

// a * b + c. Left to themselves, x86 compilers fuse this in some loops and not in others, and a row's bits
// would depend on the loop that it fell to.
inline Vector multiply_add(float a, Vector b, Vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#else
  return a * b + c;
#endif
}

// `vector` where the mask is set, and 0 elsewhere.
inline Vector keep(Mask mask, Vector vector) { return bit_cast<Vector>(mask & bit_cast<Mask>(vector)); }

// A bit for each lane, the first lowest.
inline unsigned to_bits(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bit_cast<__m256>(mask));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

inline Mask from_bits(int bits) {
  Mask lane_bits{};
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
  return (lane_bits & bits) != 0;
}

}  // namespace sparsepool
