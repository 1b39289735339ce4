// Hopper's matrix instruction, which four warps issue together on operands in shared memory.
#pragma once

#include <type_traits>

#include "cuda/numeric.cuh"

namespace sparsepool {

// Tells wgmma of a slab that is laid out by `swizzled`. A transposed operand goes on in the next slab.
template <int kRowBytes, int kSlabBytes = 16>
__device__ __forceinline__ uint64_t describe_slab(uint32_t address) {
  constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2, kEightRows = 8 * kRowBytes / 16;
  return (kSwizzle << 62 | kEightRows << 32 | kSlabBytes / 16 << 16) | address / 16;
}

// wgmma reads shared memory by another way than cp.async writes it.
__device__ __forceinline__ void show_copies_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An operand in registers must be complete before `begin_products`, past which the compiler might move it.
__device__ __forceinline__ void keep_before_products(uint32_t (&operand)[4]) {
#pragma unroll
  for (uint32_t& bits : operand) asm volatile("" : "+r"(bits));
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
#define NAMES_256                                                                  \
  NAMES_128                                                                        \
  ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"               \
  ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"               \
  ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113" \
  ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32, SIXTEEN(16)
#define SUMS_96 SUMS_64, SIXTEEN(32)
#define SUMS_128 SUMS_96, SIXTEEN(48)
#define SUMS_256 SUMS_128, SIXTEEN(64), SIXTEEN(80), SIXTEEN(96), SIXTEEN(112)
#define WGMMA(n, type, transposed)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##n \
               "}, %0, %1, 1, 1, 1, " transposed ", " transposed ";"                          \
               : "+l"(a), "+l"(b), SUMS_##n)

// sums[64 x n] += a[64 x 16] * b[n x 16]^T. If kTransposed, the slabs hold both operands' transposes.
#define DEFINE_WGMMA(n)                                                                 \
  template <typename T, bool kTransposed = false>                                       \
  __device__ __forceinline__ void wgmma(float (&sums)[n / 2], uint64_t a, uint64_t b) { \
    constexpr bool kHalf = std::is_same_v<T, half>;                                     \
    if constexpr (kHalf && !kTransposed) WGMMA(n, "f16", "0");                          \
    if constexpr (kHalf && kTransposed) WGMMA(n, "f16", "1");                           \
    if constexpr (!kHalf && !kTransposed) WGMMA(n, "bf16", "0");                        \
    if constexpr (!kHalf && kTransposed) WGMMA(n, "bf16", "1");                         \
  }
DEFINE_WGMMA(32)
DEFINE_WGMMA(64)
DEFINE_WGMMA(96)
DEFINE_WGMMA(128)
DEFINE_WGMMA(256)

// sums[64 x n] += a[64 x 8] * b[n x 8]^T in TF32, with `a` in the registers that mma.sync would take. Unless
// `accumulate`, the sums start from 0.
#define DEFINE_WGMMA_TF32(n, names_of_a)                                                               \
  __device__ __forceinline__ void wgmma_tf32(float (&sums)[n / 2], const uint32_t (&a)[4], uint64_t b, \
                                             int accumulate) {                                         \
    asm volatile(                                                                                      \
        "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"                                                      \
        "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" NAMES_##n "}, {" names_of_a        \
                                                                              "}, %1, p, 1, 1; }"      \
        : "+r"(accumulate), "+l"(b), SUMS_##n                                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                 \
  }
DEFINE_WGMMA_TF32(32, "%18,%19,%20,%21")
DEFINE_WGMMA_TF32(64, "%34,%35,%36,%37")
DEFINE_WGMMA_TF32(96, "%50,%51,%52,%53")
DEFINE_WGMMA_TF32(128, "%66,%67,%68,%69")

}  // namespace sparsepool
