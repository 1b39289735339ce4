// The check of a norm's four vectors, which in Python takes a twentieth of a layer's time on the host.
#pragma once

#include <optional>

#include "bindings/unpack.h"

namespace sparsepool {

// Nothing for a subclass, for a tensor without memory of its own, or on a torch without DLPack's table.
inline std::optional<dlpack::View> plain_view(py::handle value) {
  dlpack::View view;
  if (!is_plain_tensor(value) || !torch_view_function()) return std::nullopt;
  if (torch_view_function()(value.ptr(), &view) == 0) return view;
  PyErr_Clear();
  return std::nullopt;
}

// Whether each is a contiguous `[channels]` of a kernel's floating type, on the device of `rows`.
// False also where that is not quickly seen.
inline bool are_vectors(py::handle rows, int64_t channels, const py::tuple& vectors) {
  const std::optional<dlpack::View> like = plain_view(rows);
  if (!like) return false;
  for (const py::handle vector : vectors) {
    const std::optional<dlpack::View> view = plain_view(vector);
    if (!view || view->ndim != 1 || view->shape[0] != channels || view->strides[0] != 1) return false;
    if (view->device_type != like->device_type || view->device_index != like->device_index) return false;
    if (view->code != dlpack::kBfloat && (view->code != dlpack::kFloat || view->bits > 32)) return false;
  }
  return true;
}

}  // namespace sparsepool
