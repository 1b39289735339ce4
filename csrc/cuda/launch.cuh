// Launching a kernel on torch's stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/warp.cuh"
#include "interface/types.h"

#ifndef SPARSEPOOL_WGMMA
#define SPARSEPOOL_WGMMA 0  // setup.py sets it when it builds for sm_90a
#endif

namespace sparsepool {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("sparsepool: CUDA error: ") + cudaGetErrorString(error));
}

inline cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.stream); }

struct Gpu {
  int capability;    // such as 86
  int architecture;  // that the running code was written for: 75 if the driver compiled it from sm_75's PTX
  int multiprocessors;
  int shared_per_block;  // bytes, the most that a kernel can ask for
  int shared_per_multiprocessor;
};
// The launch's device must be the current one.
Gpu gpu_of(const Launch& launch);

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;
  bool early = false;        // the kernel calls await_predecessor, so it may start while that one ends
  bool cooperative = false;  // all blocks must run at once
  bool clustered = false;    // on Hopper: the blocks along y form a cluster
};

// For __launch_bounds__: `blocks`, or as many as the threads of a multiprocessor allow.
constexpr int blocks_that_fit(int threads, int blocks) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  return std::min(blocks, 1024 / threads);
#else
  return std::min(blocks, 1536 / threads);
#endif
}

// One thread for each of `items`.
inline Grid grid_for(int64_t items, int threads = 256) {
  return {dim3(static_cast<unsigned>(ceil_div(items, threads))), dim3(threads)};
}

__device__ __forceinline__ int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Comes before the first access to global memory in a kernel that starts early.
__device__ __forceinline__ void await_predecessor() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Whether this is an H100 or its kin, running code that was built for it.
inline bool on_hopper(const Launch& launch) {
  return SPARSEPOOL_WGMMA && gpu_of(launch).capability == 90 && gpu_of(launch).architecture == 90;
}

// Lets a kernel have all of a block's shared memory on the current device.
void allow_all_shared_memory(const void* kernel, const Launch& launch);

// An empty grid is no error: nothing runs.
template <typename... Params, typename... Args>
void start(void (*kernel)(Params...), const Grid& grid, const Launch& launch, const Args&... args) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  if (grid.shared_bytes > 32 * 1024) allow_all_shared_memory(reinterpret_cast<const void*>(kernel), launch);
  cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                            stream_of(launch)};
  cudaLaunchAttribute attributes[2]{};
  config.attrs = attributes;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (grid.cooperative) {
    add(cudaLaunchAttributeCooperative).cooperative = 1;
  } else if (grid.early && on_hopper(launch)) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  if (grid.clustered) add(cudaLaunchAttributeClusterDimension).clusterDim = {1, grid.blocks.y, 1};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace sparsepool
