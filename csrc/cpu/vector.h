// The widest vector of floats that this build's instruction set has, and runs of values in memory.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/numeric.h"

namespace sparsepool {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectorRegisters = 32;
#else
constexpr int kLanes = 4, kVectorRegisters = 16;
#endif
constexpr int kCacheLine = 64;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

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

template <typename From, typename To>
void convert(const From* __restrict from, int count, To* __restrict to) {
  for (int i = 0; i < count; ++i) to[i] = static_cast<float>(from[i]);
}

#ifdef __F16C__
inline void convert(const half* from, int count, float* to) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  for (; i < count; ++i) to[i] = from[i];
}

inline void convert(const float* from, int count, half* to) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  for (; i < count; ++i) to[i] = from[i];
}
#endif

// Floats that start on a cache line, so that no vector straddles two. They are not initialised.
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(new (kAlignment) float[count]) {}
  float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(float* data) const { operator delete[](data, kAlignment); }
  };
  std::unique_ptr<float[], Free> data_;
};

}  // namespace sparsepool
