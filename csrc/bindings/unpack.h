// Fills a kernel's argument struct from Python values, by the names of its fields.
//
//   pointer, Floats  <- a tensor of that type, on the kernel's device      enum    <- the value's name
//   void*            <- a tensor of the call's `dtype`                     Ints    <- a sequence
//   struct           <- a dict or a named tuple                            number  <- int or float
//
// A number, enum or Ints must be given. Any other field is cleared if it is None or left out.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <vector>

#include "bindings/dlpack.h"
#include "interface/types.h"

namespace sparsepool {

namespace py = pybind11;

// These are looked up once. The references are never dropped, since statics outlive the interpreter.
inline py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }
inline py::handle from_torch(const char* text) {
  return py::object(py::module_::import("torch").attr(text)).release();
}

// False for a tensor without memory of its own, and on a torch without DLPack's table.
inline bool read_view(py::handle tensor, dlpack::View& view) {
  static const dlpack::ViewOf view_of = dlpack::view_function(from_torch("Tensor"));
  if (view_of && view_of(tensor.ptr(), &view) == 0) return true;
  PyErr_Clear();
  return false;
}

inline bool is_plain_tensor(py::handle value) {
  static const py::handle tensor = from_torch("Tensor");
  static const py::handle parameter = py::object(from_torch("nn").attr("Parameter")).release();
  const py::handle type = py::type::handle_of(value);
  return type.is(tensor) || type.is(parameter);
}

}  // namespace sparsepool

#define SPARSEPOOL_FIELD(field, text)              \
  {                                                \
    static const py::handle name = interned(text); \
    visit(name, all.field);                        \
  }

#include "declarations.h"  // written by declare.py

namespace sparsepool {

template <typename T>
constexpr size_t kIntsCapacity = 0;
template <int kCapacity>
constexpr size_t kIntsCapacity<Ints<kCapacity>> = kCapacity;

template <typename T>
constexpr const char* kTorchType = std::is_same_v<T, int64_t>   ? "int64"
                                   : std::is_same_v<T, int16_t> ? "int16"
                                   : std::is_same_v<T, uint8_t> ? "uint8"
                                   : std::is_integral_v<T>      ? "int32"
                                                                : "float32";

class Unpacker {
 public:
  // The device is a GPU's index, or -1 for the CPU.
  explicit Unpacker(int device) : device_(device) {}

  // From the keywords of a vectorcall.
  template <typename Struct>
  void read_keywords(PyObject* const* values, PyObject* names, Struct& all) {
    const Py_ssize_t count = names ? PyTuple_GET_SIZE(names) : 0;
    const auto find = [&](py::handle name) -> PyObject* {
      for (Py_ssize_t i = 0; i < count; ++i) {
        if (PyTuple_GET_ITEM(names, i) == name.ptr()) return values[i];
      }
      return nullptr;
    };
    if (read_each(all, find) != count)
      fail(py::str(py::type_id<Struct>()), "lacks some of the fields {}", py::handle(names));
  }

 private:
  // `find` gives a field's value or null. Returns how many it found.
  template <typename Struct, typename Find>
  Py_ssize_t read_each(Struct& all, Find find) {
    Py_ssize_t found = 0;
    each_field(all, [&](py::handle name, auto& field) {
      PyObject* const value = find(name);
      found += value != nullptr;
      read(name, value == Py_None ? nullptr : value, field);
    });
    return found;
  }

  template <typename Struct>
  void read_fields(py::handle source, Struct& all) {
    if (!PyDict_Check(source.ptr())) {
      py::object value;
      read_each(all, [&](py::handle name) { return (value = py::getattr(source, name)).ptr(); });
    } else if (read_each(all, [&](py::handle name) { return PyDict_GetItem(source.ptr(), name.ptr()); }) !=
               PyDict_GET_SIZE(source.ptr())) {
      fail(py::str(py::type_id<Struct>()), "lacks some of the fields {}", py::list(source.attr("keys")()));
    }
  }

  template <typename... Parts>
  [[noreturn]] static void fail(py::handle name, const char* what, const Parts&... parts) {
    throw py::type_error("sparsepool: " + std::string(py::str(name)) + " " +
                         std::string(py::str(what).format(parts...)) + ".");
  }

  static py::object call(py::handle object, py::handle method) {
    PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  template <typename T>
  void read(py::handle name, py::handle value, T& field) {
    if constexpr (std::is_pointer_v<T>) {
      using Element = std::remove_const_t<std::remove_pointer_t<T>>;
      if (!value) return;
      const Memory memory = memory_of(name, value);
      check_type<Element>(name, memory.dtype);
      field = static_cast<T>(memory.address);
    } else if constexpr (std::is_same_v<T, Floats>) {
      if (!value) return;
      const Memory memory = memory_of(name, value);
      field = {memory.address, float_type(name, memory.dtype)};
    } else if constexpr (std::is_same_v<T, bool>) {
      field = value && (value.ptr() == Py_True || (value.ptr() != Py_False && value.cast<bool>()));
    } else if constexpr (std::is_class_v<T> && kIntsCapacity<T> == 0) {
      if (value) read_fields(value, field);
    } else if (!value) {
      fail(name, "is missing");
    } else if constexpr (std::is_same_v<T, DType>) {
      field = float_type(name, value), check_features_type(name, value);
    } else if constexpr (std::is_enum_v<T>) {
      field = static_cast<T>(place_among(name, value, names_of(T{})));
    } else if constexpr (std::is_arithmetic_v<T>) {
      field = value.cast<T>();
    } else {
      const py::tuple items = py::reinterpret_borrow<py::object>(value);
      if (items.size() > kIntsCapacity<T>) fail(name, "has over {} values", kIntsCapacity<T>);
      for (size_t i = 0; i < items.size(); ++i) field.values[i] = items[i].cast<int64_t>();
    }
  }

  static int place_among(py::handle name, py::handle value, const std::vector<const char*>& names) {
    for (size_t i = 0; PyUnicode_Check(value.ptr()) && i < names.size(); ++i) {
      if (PyUnicode_CompareWithASCIIString(value.ptr(), names[i]) == 0) return static_cast<int>(i);
    }
    fail(name, "cannot be {!r}", value);
  }

  static DType float_type(py::handle name, py::handle dtype) {
    static const py::handle known[] = {from_torch("float32"), from_torch("float16"), from_torch("bfloat16")};
    for (int i = 0; i < 3; ++i) {
      if (dtype.is(known[i])) return static_cast<DType>(i);
    }
    fail(name, "is {}; expected float32, float16 or bfloat16", dtype);
  }

  void check_features_type(py::handle name, py::handle dtype) {
    if (!features_type_) features_type_ = dtype;
    if (!dtype.is(features_type_)) fail(name, "is {}; expected {}", dtype, features_type_);
  }

  template <typename Element>
  void check_type(py::handle name, py::handle dtype) {
    if constexpr (std::is_void_v<Element>) {
      check_features_type(name, dtype);
    } else {
      static const py::handle expected = from_torch(kTorchType<Element>);
      if (!dtype.is(expected)) fail(name, "is {}; expected {}", dtype, expected);
    }
  }

  struct Memory {
    void* address;
    py::handle dtype;  // Torch's types live for ever.
  };

  Memory memory_of(py::handle name, py::handle value) const {
    static const py::handle tensor = from_torch("Tensor"), hook = interned("__torch_dispatch__");
    const py::handle type = py::type::handle_of(value);
    // A fake tensor, or any other that stands for values which it does not hold, has an address all the same.
    if (!is_plain_tensor(value) &&
        !(py::isinstance(value, tensor) && py::getattr(type, hook).is(py::getattr(tensor, hook)))) {
      fail(name, "is a {}; expected a plain tensor", type);
    }
    if (dlpack::View view; read_view(value, view)) {
      if (const py::handle dtype = dtype_of(view); dtype && view.data && is_here(view)) {
        return {view.data + view.byte_offset, dtype};
      }
    }
    return memory_by_asking(name, value);
  }

  bool is_here(const dlpack::View& view) const {
    return device_ < 0 ? view.device_type == dlpack::kCpu
                       : view.device_type == dlpack::kCuda && view.device_index == device_;
  }

  // Null for a type that is seldom passed.
  static py::handle dtype_of(const dlpack::View& view) {
    static const py::handle float32 = from_torch("float32"), float16 = from_torch("float16"),
                            bfloat16 = from_torch("bfloat16"), int32 = from_torch("int32"),
                            int64 = from_torch("int64"), uint8 = from_torch("uint8");
    if (view.code == dlpack::kFloat)
      return view.bits == 32 ? float32 : view.bits == 16 ? float16 : py::handle();
    if (view.code == dlpack::kInt) return view.bits == 32 ? int32 : view.bits == 64 ? int64 : py::handle();
    if (view.code == dlpack::kBfloat) return bfloat16;
    return view.code == dlpack::kUnsigned && view.bits == 8 ? uint8 : py::handle();
  }

  Memory memory_by_asking(py::handle name, py::handle tensor) const {
    static const py::handle data_ptr = interned("data_ptr"), get_device = interned("get_device"),
                            is_cpu = interned("is_cpu"), numel = interned("numel"), dtype = interned("dtype");
    if (device_ < 0 ? py::getattr(tensor, is_cpu).ptr() != Py_True
                    : PyLong_AsLong(call(tensor, get_device).ptr()) != device_) {
      fail(name, "is on {}; expected {}", tensor.attr("device"),
           device_ < 0 ? "cpu" : "cuda:" + std::to_string(device_));
    }
    void* const address = PyLong_AsVoidPtr(call(tensor, data_ptr).ptr());
    if (!address && call(tensor, numel).cast<int64_t>() > 0) fail(name, "has no memory");
    return {address, py::getattr(tensor, dtype).ptr()};
  }

  int device_;
  py::handle features_type_;  // of every void*
};

}  // namespace sparsepool
