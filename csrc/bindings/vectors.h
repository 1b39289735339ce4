// The check of a norm's four vectors, which in Python takes a twentieth of a layer's time on the host.
#pragma once

#include "bindings/unpack.h"

namespace sparsepool {

// Whether each is a contiguous `[channels]` of a kernel's floating type, on the device of `rows`.
// False also where that is not quickly seen.
inline bool are_vectors(py::handle rows, int64_t channels, const py::tuple& vectors) {
  dlpack::View like, view;
  if (!is_plain_tensor(rows) || !read_view(rows, like)) return false;
  for (const py::handle vector : vectors) {
    if (!is_plain_tensor(vector) || !read_view(vector, view)) return false;
    if (view.ndim != 1 || view.shape[0] != channels || view.strides[0] != 1) return false;
    if (view.device_type != like.device_type || view.device_index != like.device_index) return false;
    if (view.code != dlpack::kBfloat && (view.code != dlpack::kFloat || view.bits > 32)) return false;
  }
  return true;
}

}  // namespace sparsepool
