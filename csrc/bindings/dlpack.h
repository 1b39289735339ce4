// A tensor's address, device and type in one C call, through DLPack's exchange table. Asking Python for the
// three takes ten times as long. Torch has the table from 2.10 on.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace sparsepool::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2 };
enum TypeCode : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4 };

struct View {
  char* data;
  DeviceType device_type;
  int32_t device_index, ndim;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

// It returns 0, or sets a Python error.
using ViewOf = int (*)(void* tensor, View* view);

struct ExchangeTable {
  uint32_t major, minor;
  void *earlier_table, *allocate, *export_owned, *import_owned;
  ViewOf view_of;
};

// Null if this torch has no table of version 1.
inline ViewOf view_function(pybind11::handle tensor_type) {
  constexpr const char* kName = "dlpack_exchange_api";
  const pybind11::object capsule =
      pybind11::getattr(tensor_type, "__dlpack_c_exchange_api__", pybind11::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kName)) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return table->major == 1 ? table->view_of : nullptr;
}

}  // namespace sparsepool::dlpack
