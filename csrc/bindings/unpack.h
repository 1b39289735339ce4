// Fills a kernel's argument struct from Python values, field by field in the order of declaration.
//
//   pointer, Floats  <- a tensor or None       DType         <- a torch.dtype
//   number, enum     <- int, float or bool     Ints, struct  <- a tuple (None clears a struct)
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <utility>

#include "interface/types.h"

namespace sparsepool {

namespace py = pybind11;

// Looked up once. The references are never dropped, since statics outlive the interpreter.
inline py::handle name(const char* text) { return PyUnicode_InternFromString(text); }
inline py::handle from_torch(const char* text) {
  return py::object(py::module_::import("torch").attr(text)).release();
}

template <typename T>
T unpack(py::handle value);

struct Field {
  py::handle value;

  template <typename T>
  operator T() const {
    return unpack<T>(value);
  }
};

// A struct has as many fields as the longest list that initialises it.
template <typename T, typename Void, typename... Fields>
constexpr size_t kFieldCount = sizeof...(Fields) - 1;
template <typename T, typename... Fields>
constexpr size_t kFieldCount<T, std::void_t<decltype(T{Fields{}...})>, Fields...> =
    kFieldCount<T, void, Fields..., Field>;

template <typename T, size_t... I>
T unpack_fields(const py::tuple& values, std::index_sequence<I...>) {
  if (values.size() != sizeof...(I)) {
    throw py::type_error(py::type_id<T>() + " has " + std::to_string(sizeof...(I)) + " fields, got " +
                         std::to_string(values.size()));
  }
  return T{Field{PyTuple_GET_ITEM(values.ptr(), I)}...};
}

inline void* unpack_pointer(py::handle tensor) {
  static const py::handle data_ptr = name("data_ptr");
  if (tensor.is_none()) return nullptr;
  const auto address =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr.ptr()));
  if (!address) throw py::error_already_set();
  return PyLong_AsVoidPtr(address.ptr());
}

inline DType unpack_dtype(py::handle dtype) {
  static const py::handle known[] = {from_torch("float32"), from_torch("float16"), from_torch("bfloat16")};
  for (int i = 0; i < 3; ++i) {
    if (dtype.is(known[i])) return static_cast<DType>(i);
  }
  throw py::type_error("expected float32, float16 or bfloat16, got " + std::string(py::str(dtype)));
}

inline Floats unpack_floats(py::handle tensor) {
  static const py::handle dtype = name("dtype");
  if (tensor.is_none()) return {};
  return {unpack_pointer(tensor), unpack_dtype(py::getattr(tensor, dtype))};
}

template <typename T>
constexpr size_t kIntsCapacity = 0;
template <int kCapacity>
constexpr size_t kIntsCapacity<Ints<kCapacity>> = kCapacity;

template <typename T>
T unpack(py::handle value) {
  if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(unpack_pointer(value));
  } else if constexpr (std::is_same_v<T, Floats>) {
    return unpack_floats(value);
  } else if constexpr (std::is_same_v<T, DType>) {
    return unpack_dtype(value);
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(value.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value.cast<T>();
  } else if constexpr (kIntsCapacity<T> > 0) {
    const auto items = value.cast<py::tuple>();
    if (items.size() > kIntsCapacity<T>) throw py::type_error("too many values for " + py::type_id<T>());
    T ints{};
    for (size_t i = 0; i < items.size(); ++i) ints.values[i] = items[i].cast<int64_t>();
    return ints;
  } else {
    if (value.is_none()) return T{};
    return unpack_fields<T>(value.cast<py::tuple>(), std::make_index_sequence<kFieldCount<T, void, Field>>{});
  }
}

}  // namespace sparsepool
