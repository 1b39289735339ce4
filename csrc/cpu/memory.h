// Scratch memory, and prefetching.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace sparsepool {

constexpr int kCacheLine = 64;

// Starts to fetch values into the second-level cache.
template <typename T>
void prefetch(const T* data, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(data + i, 0, 2);
  asm volatile("");  // GCC drops calls to a function that does nothing but prefetch.
}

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
