// Asynchronous copies into shared memory, and the layout that the tensor cores read from there.
#pragma once

#include <cstdint>

namespace sparsepool {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies 16 bytes or, if they do not exist, writes zeros without touching `from`.
__device__ __forceinline__ void copy_or_zero(uint32_t to, const void* from, bool exists) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
      "l"(from), "r"(int{exists}));
}

__device__ __forceinline__ void copy_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from));
}

// Volatile, or the compiler would keep every row's 64-bit offset in registers from one stage to the next.
__device__ __forceinline__ const char* row_address(const void* matrix, uint32_t row, uint32_t pitch_bytes) {
  const char* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch_bytes), "l"(matrix));
  return address;
}

// `wanted ? *from : otherwise`, without waiting for the load. Written plainly, the choice is made after it.
__device__ __forceinline__ int load_or(bool wanted, const void* from, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(int{wanted}));
  return otherwise;
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Where a 16-byte chunk lies in a slab of 64-byte or 128-byte rows. The chunks of a row trade places, so that
// eight rows of one column fall into different banks.
template <int kRowBytes>
__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (kRowBytes == 128 ? row % 8 : row / 2 % 4)) * 16;
}

}  // namespace sparsepool
