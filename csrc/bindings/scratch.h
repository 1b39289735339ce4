// Memory for the length of one call. On a GPU it comes from torch's allocator.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <utility>
#include <vector>

#include "interface/types.h"

namespace sparsepool {

namespace py = pybind11;

// Torch's allocator for its current GPU: allocate(bytes, stream) gives an address, and release takes it.
struct Allocator {
  py::object allocate, release;
};

// A block that a GPU's default stream keeps for good, since asking the allocator takes half as long as a
// launch. No graph can capture that stream. One call at a time has the block, as two threads' kernels would
// interleave.
struct Workspace {
  static constexpr int64_t kBytes = 4 << 20, kAlignment = 512;
  char* memory = nullptr;
  bool is_taken = false;

  // With the interpreter's lock held.
  static Workspace& of(int device) {
    static std::map<int, Workspace> all;
    return all[device];
  }
};

class HostScratch final : public ScratchSource {
 public:
  HostScratch(const Allocator&, int, uintptr_t) {}

  void* borrow(int64_t bytes) override { return blocks_.emplace_back(bytes).data(); }

 private:
  std::vector<std::vector<std::byte>> blocks_;
};

// The allocator reuses a block only on its stream, so it may have it back while the kernels still run.
// A bare block is quicker to get than a tensor. Made and destroyed with the interpreter's lock held.
class CudaScratch final : public ScratchSource {
 public:
  CudaScratch(const Allocator& allocator, int device, uintptr_t stream)
      : allocator_(allocator), stream_(stream) {
    Workspace& workspace = Workspace::of(device);
    // A sanitizer turns torch's cache off, to see the ends of each block.
    static const bool caches = !std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING");
    if (stream || !caches) return;
    if (!workspace.memory) {
      void* const block = PyLong_AsVoidPtr(allocator.allocate(Workspace::kBytes, 0).ptr());
      if (!workspace.memory) workspace.memory = static_cast<char*>(block);  // Another thread may have run.
    }
    if (!std::exchange(workspace.is_taken, true)) workspace_ = &workspace;
  }

  void* borrow(int64_t bytes) override {
    if (workspace_ && used_ + bytes <= Workspace::kBytes)
      return workspace_->memory + std::exchange(used_, round_up(used_ + bytes, Workspace::kAlignment));
    const py::gil_scoped_acquire locked;
    blocks_.push_back(allocator_.allocate(std::max<int64_t>(bytes, 1), stream_));
    return PyLong_AsVoidPtr(blocks_.back().ptr());
  }

  ~CudaScratch() {
    if (workspace_) workspace_->is_taken = false;
    for (const py::object& block : blocks_) {
      if (!py::reinterpret_steal<py::object>(PyObject_CallOneArg(allocator_.release.ptr(), block.ptr()))) {
        PyErr_WriteUnraisable(allocator_.release.ptr());
      }
    }
  }

 private:
  const Allocator& allocator_;
  uintptr_t stream_;
  Workspace* workspace_ = nullptr;
  int64_t used_ = 0;
  std::vector<py::object> blocks_;
};

}  // namespace sparsepool
