#include <map>
#include <mutex>
#include <set>
#include <utility>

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

Gpu describe_current(int device) {
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe));
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  Gpu gpu{10 * major + attribute(cudaDevAttrComputeCapabilityMinor, device), code.ptxVersion,
          attribute(cudaDevAttrMultiProcessorCount, device),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)};
  // Code for sm_75 keeps to that card's limit on any card, so that a later one can test it.
  if (gpu.architecture < 80) gpu.shared_per_block = gpu.shared_per_multiprocessor = 64 * 1024;
  return gpu;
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
    describe_current(device);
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
  thread_local std::map<int, Gpu> gpus;
  auto known = gpus.find(launch.device);
  if (known == gpus.end()) known = gpus.emplace(launch.device, describe_current(launch.device)).first;
  Gpu gpu = known->second;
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
