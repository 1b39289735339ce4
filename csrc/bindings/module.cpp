// The Python module of one backend. `bind` gives each kernel of csrc/interface as a function that takes its
// struct's fields as keywords, and each constant there.
#include "bindings/scratch.h"
#include "bindings/unpack.h"
#include "bindings/vectors.h"
#include "interface/device.h"

namespace sparsepool {

#ifndef SPARSEPOOL_GPUS
struct DeviceGuard {
  explicit DeviceGuard(int) {}
};
using CallScratch = HostScratch;
#else
using CallScratch = CudaScratch;
using DeviceGuard = CudaDeviceGuard;
#endif

struct Target {
  int device;
  uintptr_t stream;
  int workers;
  Allocator allocator;
};

py::object exported(int constant, const Target&) { return py::int_(constant); }

template <typename Args>
struct Bound {
  void (*kernel)(const Args&, const Launch&);
  Target target;

  // A plain vectorcall, since pybind11 would copy the keywords into a dict twice.
  static PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
    try {
      if (positional) throw py::type_error("sparsepool: a kernel takes its arguments by name.");
      const auto& [kernel, target] = *static_cast<const Bound*>(PyCapsule_GetPointer(self, nullptr));
      Args args{};
      Unpacker(target.device).read_keywords(values, names, args);
      CallScratch scratch(target.allocator, target.device, target.stream);
      const py::gil_scoped_release unlocked;
      const DeviceGuard guard(target.device);
      kernel(args, Launch{target.device, reinterpret_cast<void*>(target.stream), target.workers, &scratch});
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return PyErr_Occurred() ? nullptr : py::none().release().ptr();
  }
};

template <typename Args>
py::object exported(void (*kernel)(const Args&, const Launch&), const Target& target) {
  static PyMethodDef method{"kernel",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Bound<Args>::call)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  const py::capsule bound(new Bound<Args>{kernel, target},
                          [](void* self) { delete static_cast<Bound<Args>*>(self); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, bound.ptr()));
}

py::dict bind(int device, uintptr_t stream, int workers, py::object allocate, py::object release) {
  const Target target{device, stream, workers, {allocate, release}};
  py::dict all;
  each_export([&](const char* name, auto thing) { all[name] = exported(thing, target); });
  return all;
}

int fill_module(PyObject* object) noexcept {
  try {
    auto module = py::reinterpret_borrow<py::module_>(object);
    module.def("bind", bind, py::arg("device"), py::arg("stream"), py::arg("workers"), py::arg("allocate"),
               py::arg("release"));
    module.def("are_vectors", are_vectors);
#ifdef SPARSEPOOL_GPUS
    module.attr("gpus") = SPARSEPOOL_GPUS;
    module.def("device_problem", device_problem);
    module.def("capture_id", capture_id);
#endif
    return 0;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ImportError, error.what());
    return -1;
  }
}

}  // namespace sparsepool
