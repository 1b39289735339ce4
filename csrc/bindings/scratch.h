// Memory for the length of one call. On a GPU it comes from torch's allocator.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <vector>

#include "interface/types.h"

namespace sparsepool {

namespace py = pybind11;

// Torch's allocator for its current GPU: allocate(bytes, stream) gives an address, and release takes it.
struct Allocator {
  py::object allocate, release;
};

class HostScratch final : public ScratchSource {
 public:
  HostScratch(const Allocator&, uintptr_t) {}

  void* borrow(int64_t bytes) override { return blocks_.emplace_back(bytes).data(); }

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

// The allocator reuses a block only on its stream, so it may have it back while the kernels still run.
// A bare block is quicker to get than a tensor. Made and destroyed with the interpreter's lock held.
class CudaScratch final : public ScratchSource {
 public:
  CudaScratch(const Allocator& allocator, uintptr_t stream) : allocator_(allocator), stream_(stream) {}

  void* borrow(int64_t bytes) override {
    const py::gil_scoped_acquire locked;
    blocks_.push_back(allocator_.allocate(std::max<int64_t>(bytes, 1), stream_));
    return PyLong_AsVoidPtr(blocks_.back().ptr());
  }

  ~CudaScratch() {
    for (const py::object& block : blocks_) {
      if (!py::reinterpret_steal<py::object>(PyObject_CallOneArg(allocator_.release.ptr(), block.ptr()))) {
        PyErr_WriteUnraisable(allocator_.release.ptr());
      }
    }
  }

 private:
  const Allocator& allocator_;
  uintptr_t stream_;
  std::vector<py::object> blocks_;
};

}  // namespace sparsepool
