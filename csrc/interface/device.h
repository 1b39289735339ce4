// The CUDA backend's dealings with the driver.
#pragma once

#include <cstdint>
#include <string>

namespace sparsepool {

// Why this build cannot run on a GPU, in the runtime's words. Empty if it can.
std::string device_problem(int device);

// The number of the graph that a stream is capturing. No two captures of a process share one.
uint64_t capture_id(uintptr_t stream);

// Makes a GPU the current one for as long as it lives.
class CudaDeviceGuard {
 public:
  explicit CudaDeviceGuard(int device);
  ~CudaDeviceGuard();

 private:
  int previous_;
  int device_;
};

}  // namespace sparsepool
