// Asynchronous copies into shared memory, and the layout that the tensor cores read from there.
#pragma once

#include <cstdint>

namespace sparsepool {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T>
__device__ __forceinline__ T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// copy_or_zero copies 16 bytes or, if they do not exist, writes zeros without touching `from`.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
constexpr bool kCopiesAreAsynchronous = true;

__device__ __forceinline__ void copy_or_zero(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
      "l"(from), "r"(int{exists}));
}

__device__ __forceinline__ void copy_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from));
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

template <int kCount>
struct CopyBatch {
  __device__ __forceinline__ void set(int, uint32_t to, const void* from, bool exists, bool wanted) {
    // Written plainly, it would get a branch.
    asm volatile(
        "{ .reg .pred p, q; setp.eq.b32 p, %2, 0; setp.ne.b32 q, %3, 0;\n"
        "@q cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
        "l"(from), "r"(int{exists}), "r"(int{wanted}));
  }
  __device__ __forceinline__ void finish() {}
};
#else
// On sm_75 a copy passes through registers.
constexpr bool kCopiesAreAsynchronous = false;

// kCount calls of copy_or_zero whose loads wait together, until `finish` stores them. Each must be set, by a
// constant index.
template <int kCount>
class CopyBatch {
 public:
  __device__ __forceinline__ void set(int i, uint32_t to, const void* from, bool exists, bool wanted) {
    // Written plainly, each would get a branch.
    uint4& value = values_[i] = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.b32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
                 : "l"(from), "r"(int{exists && wanted}));
    to_[i] = to, wanted_[i] = wanted;
  }
  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.b32 [%4], {%0,%1,%2,%3}; }" ::"r"(
                       values_[i].x),
                   "r"(values_[i].y), "r"(values_[i].z), "r"(values_[i].w), "r"(to_[i]), "r"(int{wanted_[i]})
                   : "memory");
    }
  }

 private:
  uint4 values_[kCount];
  uint32_t to_[kCount];
  bool wanted_[kCount];
};

__device__ __forceinline__ void copy_or_zero(uint32_t to, const void* from, bool exists) {
  CopyBatch<1> batch;
  batch.set(0, to, from, exists, true);
  batch.finish();
}

__device__ __forceinline__ void copy_word(uint32_t to, const void* from) {
  *shared_pointer<uint32_t>(to) = __ldcg(static_cast<const uint32_t*>(from));
}

__device__ __forceinline__ void commit_copies() {}

template <int kStillPending>
__device__ __forceinline__ void await_copies() {}
#endif

// Volatile, or the compiler would keep every row's 64-bit offset in registers from one stage to the next.
__device__ __forceinline__ const char* row_address(const void* matrix, uint32_t row, uint32_t pitch_bytes) {
  const char* address;
  // This is one instruction, where nvcc 13 makes three of mad.wide.
  asm volatile(
      "{ .reg .u32 low, high; mov.b64 {low, high}, %3;\n"
      "mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "=l"(address)
      : "r"(row), "r"(pitch_bytes), "l"(matrix));
  return address;
}

// `wanted ? *from : otherwise`, without waiting for the load. Written plainly, the choice is made after it.
__device__ __forceinline__ int load_or(bool wanted, const void* from, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(int{wanted}));
  return otherwise;
}

// Where a 16-byte chunk lies in a slab of 64-byte or 128-byte rows. The chunks of a row trade places, so that
// eight rows of one column fall into different banks.
template <int kRowBytes>
__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (kRowBytes == 128 ? row % 8 : row / 2 % 4)) * 16;
}

}  // namespace sparsepool
