// Memory for the length of one call. On a GPU it comes from torch's allocator.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "bindings/unpack.h"

namespace sparsepool {

class HostScratch final : public ScratchSource {
 public:
  explicit HostScratch(uintptr_t) {}

  void* borrow(int64_t bytes) override { return blocks_.emplace_back(bytes).data(); }

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

inline py::handle from_torch_c(const char* text) { return py::getattr(from_torch("_C"), text).release(); }

// The allocator reuses a block only on its stream, so it may have it back while the kernels still run.
// A bare block is quicker to get than a tensor. Made and destroyed with the interpreter's lock held.
class CudaScratch final : public ScratchSource {
 public:
  explicit CudaScratch(uintptr_t stream) : stream_(stream) {}

  void* borrow(int64_t bytes) override {
    const py::gil_scoped_acquire locked;
    static const py::handle allocate = from_torch_c("_cuda_cudaCachingAllocator_raw_alloc");
    blocks_.push_back(allocate(std::max<int64_t>(bytes, 1), stream_));
    return PyLong_AsVoidPtr(blocks_.back().ptr());
  }

  ~CudaScratch() {
    for (const py::object& block : blocks_) {
      static const py::handle release = from_torch_c("_cuda_cudaCachingAllocator_raw_delete");
      if (!py::reinterpret_steal<py::object>(PyObject_CallOneArg(release.ptr(), block.ptr()))) {
        PyErr_WriteUnraisable(release.ptr());
      }
    }
  }

 private:
  uintptr_t stream_;
  std::vector<py::object> blocks_;
};

}  // namespace sparsepool
