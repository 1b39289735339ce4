// A ring of stages in shared memory, which four producer warps fill and the consumer warps empty.
#pragma once

#include "cuda/conv/heuristics.cuh"
#include "cuda/copy.cuh"
#include "cuda/warp.cuh"

namespace sparsepool {

constexpr int kWarpgroup = 128;

// An mbarrier. It moves to its next phase each time that all its arrivals have come. `await` returns when the
// latest phase of a parity is over. Before phase 0, phase 1 counts as over.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
struct Barrier {
  static constexpr int kArrivalsAfterCopies = kWarpgroup;
  uint32_t address;

  __device__ void expect(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }
  __device__ void await(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred over;\n"
#if __CUDA_ARCH__ >= 900
        "again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
#else
        // This one does not wait, and a warp that spun on it would take turns from those that multiply.
        "again: mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
        "@!over nanosleep.u32 20;\n"
#endif
        "@!over bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};
#else
// On sm_75 a counter stands in for it. Copies are over when they return, so nothing arrives after them.
struct Barrier {
  static constexpr int kArrivalsAfterCopies = 0;
  uint32_t address;

  __device__ void expect(int arrivals) const { state() = {0, uint16_t(arrivals - 1), 0}; }
  __device__ void arrive() const {
    __threadfence_block();
    if (atomicInc(&state().arrived, state().last) != state().last) return;
    __threadfence_block();
    state().parity = state().parity ^ 1;
  }
  __device__ void arrive_after_copies() const {}
  __device__ void await(uint32_t parity) const {
    while (state().parity == parity) __nanosleep(20);
    __threadfence_block();
    __syncwarp();
  }

 private:
  struct State {
    uint32_t arrived;
    uint16_t last;
    volatile uint16_t parity;  // of the phase that is under way
  };
  __device__ State& state() const { return *shared_pointer<State>(address); }
};
#endif

// A thread's place in the ring.
class Ring {
 public:
  struct Barriers {
    uint64_t full[kMaxRingStages], empty[kMaxRingStages];
  };

  struct Use {
    bool stores;  // The producer also writes with plain stores, and so calls `pass_stored`.
    bool loads;   // The consumers read with loads of their own, not by wgmma alone.
    bool engine;  // The copy engine brings some of each stage, so one thread calls `expect_bytes`.
  };

  // For a whole block, whose first warpgroup is the producer.
  __device__ Ring(const char* memory, int stages, int stage_bytes, Barriers& barriers, Use use = {})
      : memory_(shared_address(memory)),
        barriers_(shared_address(&barriers)),
        stages_(stages),
        stage_bytes_(stage_bytes),
        lanes_arrive_(use.loads && kCopiesAreAsynchronous) {
    if (threadIdx.x < stages) {
      Barrier{shared_address(barriers.full + threadIdx.x)}.expect(Barrier::kArrivalsAfterCopies +
                                                                  use.stores * kWarpgroup / 32 + use.engine);
      Barrier{shared_address(barriers.empty + threadIdx.x)}.expect((blockDim.x - kWarpgroup) /
                                                                   (lanes_arrive_ ? 1 : 32));
    }
    __syncthreads();
  }

  __device__ uint32_t memory() const { return memory_; }
  __device__ int index() const { return stage_; }
  __device__ uint32_t stage() const { return memory_ + stage_ * stage_bytes_; }

  __device__ void await_empty() const { empty().await(lap_ ^ 1); }
  // On Hopper: the copy engine brings so many of the stage's bytes. Returns the barrier for it to tell.
  // This must count as an arrival. If it did not, the copies' arrivals could end the phase before it.
  __device__ uint32_t expect_bytes(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full().address), "r"(bytes)
                 : "memory");
    return full().address;
  }
  __device__ void pass_stored() const { arrive_as_warp(full()); }
  __device__ void pass_filled() { full().arrive_after_copies(), advance(); }

  __device__ void await_full() const { full().await(lap_); }
  __device__ void pass_emptied() { lanes_arrive_ ? empty().arrive() : arrive_as_warp(empty()), advance(); }

 private:
  __device__ Barrier full() const { return {barriers_ + 8 * stage_}; }
  __device__ Barrier empty() const { return {barriers_ + 8 * (kMaxRingStages + stage_)}; }
  __device__ static void arrive_as_warp(Barrier barrier) {
    __syncwarp();
    if (lane_index() == 0) barrier.arrive();
  }
  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
  }

  uint32_t memory_, barriers_, stages_, stage_bytes_, stage_ = 0, lap_ = 0;
  // One lane could arrive for its warp, but racecheck would take the other lanes' loads for races.
  bool lanes_arrive_;
};

__device__ __forceinline__ void sync_consumers() {
  asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x - kWarpgroup) : "memory");
}

// The shuffle shows the compiler that a warp stays together, which wgmma needs.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
}

}  // namespace sparsepool
