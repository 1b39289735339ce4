// What every kernel's interface is made of.
//
// A kernel is a function `name(const NameArgs&, const Launch&)`, declared in this folder and defined once in
// cpu/ and once in cuda/. It sees raw pointers, has device memory from torch alone and never synchronises.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace sparsepool {

class ScratchSource {
 public:
  virtual void* borrow(int64_t bytes) = 0;
};

struct Launch {
  int device;    // CUDA: the GPU's index
  void* stream;  // CUDA: torch's current stream on it
  int workers;   // CPU: torch's thread count. CUDA: the most multiprocessors to plan for
  ScratchSource* source;

  // Memory on the device for the length of this call, on a multiple of 16 bytes.
  template <typename T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(source->borrow(count * sizeof(T)));
  }
};

enum class DType { float32, float16, bfloat16 };

// A tensor whose type is read at run time, for what is too small to deserve a template: biases, statistics.
// Each backend has `read` and `write` for it.
struct Floats {
  void* data;  // null if the tensor is absent
  DType dtype;

  HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// A short tuple of integers, such as one for each axis. Entries past its length are 0.
template <int kCapacity>
struct Ints {
  int64_t values[kCapacity];

  HOST_DEVICE int64_t operator[](int i) const { return values[i]; }
};

// A CUDA graph replays with fixed sizes, so there a list of `rows` has a `count` in the device's memory, and
// the rows from that one on are padding. Without a count, all are real.
HOST_DEVICE int64_t real_rows(int64_t rows, const int32_t* count) {
  return count && *count < rows ? *count : rows;
}

template <typename A, typename B>
HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <typename A, typename B>
HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

}  // namespace sparsepool
