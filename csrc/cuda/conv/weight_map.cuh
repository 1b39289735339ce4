// On Hopper, the copy engine brings a stage's weights. That spares the producer a third of its copies.
#pragma once

#include <cuda.h>

#include "cuda/conv/ring.cuh"

namespace sparsepool {

// The packed weights in five dimensions: a row's bytes, and then the bits of its channel in the order of
// `channel_of_column`. The engine reads whole runs of 32 channels and whole stages, so not every layer has
// one.
struct WeightMap {
  CUtensorMap map;
  bool exists;

  template <typename L>
  static WeightMap of(const ConvArgs& args, const Target& target) {
    const int pitch_bytes = args.pitch * target.element_bytes;
    WeightMap weights{};
    if (!takes_weight_map(args, target) || args.out_channels % 32 || pitch_bytes % L::kKBytes || !encoder())
      return weights;
    const uint64_t row = uint64_t(args.table.offsets) * L::kParts * pitch_bytes;
    const cuuint64_t sizes[] = {row, 2, 4, 4, uint32_t(args.out_channels / 32)};
    const cuuint64_t strides[] = {row, 8 * row, 2 * row, 32 * row};
    const cuuint32_t box[] = {L::kRowBytes, 2, 4, 4, L::N / 32}, steps[] = {1, 1, 1, 1, 1};
    const auto swizzle = L::kRowBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
    weights.exists =
        row <= INT_MAX &&
        encoder()(&weights.map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 5, args.weight.data, sizes, strides, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    return weights;
  }

  // For one thread. `byte` is where the stage starts in a row, in the first of its parts.
  template <typename L>
  __device__ void copy(const Ring& ring, uint32_t slab_bytes, int first_channel, int byte,
                       int pitch_bytes) const {
    const uint32_t barrier = ring.expect_bytes(L::kWeightRows * L::kKBytes);
#pragma unroll
    for (int i = 0; i < L::kSlabs * L::kParts; ++i) {
      const int slab = i / L::kParts, part = i % L::kParts;
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %3, %3, %4}], [%5];" ::"r"(ring.stage() + slab * slab_bytes +
                                                           part * L::N * L::kRowBytes),
          "l"(&map), "r"(byte + part * pitch_bytes + slab * L::kRowBytes), "r"(0), "r"(first_channel / 32),
          "r"(barrier)
          : "memory");
    }
  }

 private:
  // It is the driver's, which nothing links to.
  static decltype(&cuTensorMapEncodeTiled) encoder() {
    static void* const found = [] {
      void* function = nullptr;
#if CUDART_VERSION >= 12050
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
      check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
      return function;
    }();
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
  }
};

}  // namespace sparsepool
