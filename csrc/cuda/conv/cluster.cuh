// Split-K on Hopper. If tiles are few, a cluster of blocks shares each one's offsets, and the blocks then add
// their sums through each other's shared memory. A cluster runs along y, and has a single tile.
#pragma once

#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/ring.cuh"
#include "cuda/conv/schedule.cuh"

namespace sparsepool {

// For all consumers, after their last stage. Each warp's rows fall to one of the blocks: returns whether to
// this one, whose `sums` are then complete. A producer counts as arrived at the barrier once it has left.
template <int N>
__device__ __forceinline__ bool join_splits(Sums<N>& sums, const TileScheduler& scheduler, uint32_t stages) {
  // Volatile, or what follows from it would take registers all through the main loop.
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  const uint32_t warp = __shfl_sync(kAllLanes, (thread - kWarpgroup) / 32, 0);
  const uint32_t own = stages + (warp * N / 8 * 32 + thread % 32) * 16;
  const bool is_ours = scheduler.takes(warp);
  sync_consumers();
  if (!is_ours) {
#pragma unroll
    for (int i = 0; i < N / 8; ++i) {
      const float* four = sums.values + 4 * i;
      shared_pointer<float4>(own)[32 * i] = {four[0], four[1], four[2], four[3]};
    }
  }
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#pragma unroll 1
  for (uint32_t block = 0; is_ours && block < gridDim.y; ++block) {
    if (block == blockIdx.y) continue;
    uint32_t theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(own), "r"(block));
#pragma unroll
    for (int i = 0; i < N / 8; ++i) {
      float4 part;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
                   : "r"(theirs + 32 * i * 16));
      float* four = sums.values + 4 * i;
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
  }
  return is_ours;
}

// A block's shared memory must last until the others have read it.
__device__ __forceinline__ void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

}  // namespace sparsepool
