// The CUDA backend's dealings with the driver.
#pragma once

#include <string>

namespace sparsepool {

// Why this build cannot run on a GPU, in the runtime's words. Empty if it can.
std::string device_problem(int device);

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
