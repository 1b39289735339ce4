// A ring of stages in shared memory, which one warpgroup fills by cp.async and others empty by wgmma.
#pragma once

#include "cuda/copy.cuh"
#include "cuda/warp.cuh"

namespace sparsepool {

constexpr int kWarpgroup = 128;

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

// A thread's place in the ring.
class Ring {
 public:
  static constexpr int kMaxStages = 16;
  struct Barriers {
    uint64_t full[kMaxStages], empty[kMaxStages];
  };

  // For a whole block, whose first warpgroup fills the stages.
  __device__ Ring(const char* memory, int stages, int stage_bytes, Barriers& barriers)
      : memory_(shared_address(memory)),
        barriers_(shared_address(&barriers)),
        stages_(stages),
        stage_bytes_(stage_bytes) {
    if (threadIdx.x < stages) {
      Barrier{shared_address(barriers.full + threadIdx.x)}.expect(kWarpgroup);
      Barrier{shared_address(barriers.empty + threadIdx.x)}.expect((blockDim.x - kWarpgroup) / 32);
    }
    __syncthreads();
  }

  __device__ uint32_t stage() const { return memory_ + stage_ * stage_bytes_; }

  __device__ void await_empty() const { empty().await(lap_ ^ 1); }
  __device__ void pass_filled() { full().arrive_after_copies(), advance(); }

  __device__ void await_full() const { full().await(lap_); }
  __device__ void pass_emptied() {
    __syncwarp();
    if (lane_index() == 0) empty().arrive();
    advance();
  }

 private:
  __device__ Barrier full() const { return {barriers_ + 8 * stage_}; }
  __device__ Barrier empty() const { return {barriers_ + 8 * (kMaxStages + stage_)}; }
  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
  }

  uint32_t memory_, barriers_, stages_, stage_bytes_, stage_ = 0, lap_ = 0;
};

// The shuffle shows the compiler that a warp stays together, which wgmma needs.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
}

}  // namespace sparsepool
