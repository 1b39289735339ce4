// Hopper's own instructions: wgmma, and the barriers of a pipeline between warps.
#pragma once

#include <type_traits>

#include "cuda/conv/copy.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {

// An mbarrier. It moves to its next phase each time that all its arrivals have come.
struct Barrier {
  uint32_t address;

  __device__ void expect(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  // Until the latest phase of this parity is over. Before phase 0, phase 1 counts as over.
  __device__ void await(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Tells wgmma of a slab that is laid out by `swizzled`.
template <int kRowBytes>
__device__ __forceinline__ uint64_t describe_slab(uint32_t address) {
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2, kEightRows = 8 * kRowBytes / 16;
  return (kSwizzle << 62 | kEightRows << 32 | 1 << 16) | address / 16;
}

// wgmma reads shared memory by another way than cp.async writes it.
__device__ __forceinline__ void show_copies_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kCount>
__device__ __forceinline__ void await_products(float (&sums)[kCount]) {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// PTX names each register of the sums. The descriptors come first, so that every list extends the last.
#define NAMES_32 "%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17"
#define NAMES_64 NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define NAMES_96 NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define NAMES_128 NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define WGMMA(n, type)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##n \
               "}, %0, %1, 1, 1, 1, 0, 0;"                                                    \
               : "+l"(a), "+l"(b), SUMS_##n)

// sums[64 x n] += a[64 x 16] * b[n x 16]^T, by four warps together.
#define DEFINE_WGMMA(n)                                                                 \
  template <typename T>                                                                 \
  __device__ __forceinline__ void wgmma(float (&sums)[n / 2], uint64_t a, uint64_t b) { \
    if constexpr (std::is_same_v<T, half>) WGMMA(n, "f16");                             \
    if constexpr (std::is_same_v<T, bfloat16>) WGMMA(n, "bf16");                        \
  }
DEFINE_WGMMA(32)
DEFINE_WGMMA(64)
DEFINE_WGMMA(96)
DEFINE_WGMMA(128)

}  // namespace sparsepool
