// Scratch memory, and hints that make memory quicker to reach.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sparsepool {

constexpr int kCacheLine = 64;

// A large new tensor has no pages yet, and faulting them in 4 KiB at a time takes longer than a light kernel.
// Many Linux systems give huge pages only to those who ask.
template <typename T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = reinterpret_cast<uintptr_t>(data + count) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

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
