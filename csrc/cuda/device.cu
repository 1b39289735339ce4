#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "cuda/launch.cuh"
#include "interface/device.h"

namespace sparsepool {
namespace {

__global__ void probe() {}

int attribute(cudaDeviceAttr which, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

std::vector<Gpu> all_gpus() {
  int count;
  check(cudaGetDeviceCount(&count));
  std::vector<Gpu> gpus;
  for (int i = 0; i < count; ++i) {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, i);
    gpus.push_back({10 * major + attribute(cudaDevAttrComputeCapabilityMinor, i),
                    attribute(cudaDevAttrMultiProcessorCount, i),
                    attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, i),
                    attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, i)});
  }
  return gpus;
}

}  // namespace

CudaDeviceGuard::CudaDeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_));
  if (previous_ != device_) check(cudaSetDevice(device_));
}

CudaDeviceGuard::~CudaDeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

std::string device_problem(int device) {
  try {
    const CudaDeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

uint64_t capture_id(uintptr_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(reinterpret_cast<cudaStream_t>(stream), &status, &id));
  return id;
}

Gpu gpu_of(const Launch& launch) {
  static const std::vector<Gpu> gpus = all_gpus();
  Gpu gpu = gpus[launch.device];
  gpu.multiprocessors = std::min(gpu.multiprocessors, launch.workers);
  return gpu;
}

void allow_all_shared_memory(const void* kernel, const Launch& launch) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({kernel, launch.device})) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int bytes = gpu_of(launch).shared_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  allowed.insert({kernel, launch.device});
}

}  // namespace sparsepool
