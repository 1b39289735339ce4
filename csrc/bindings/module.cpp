// The Python module of one backend. `bind` gives each kernel of csrc/interface as a function that takes its
// struct's fields as keywords, and each constant there.
#include "bindings/scratch.h"
#include "bindings/unpack.h"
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
py::object exported(void (*kernel)(const Args&, const Launch&), const Target& target) {
  return py::cpp_function([kernel, target](const py::kwargs& fields) {
    Args args{};
    Unpacker(target.device).read_fields(fields, args);
    CallScratch scratch(target.allocator, target.stream);
    const py::gil_scoped_release unlocked;
    const DeviceGuard guard(target.device);
    kernel(args, Launch{target.device, reinterpret_cast<void*>(target.stream), target.workers, &scratch});
  });
}

py::dict bind(int device, uintptr_t stream, int workers, py::object allocate, py::object release) {
  const Target target{device, stream, workers, {allocate, release}};
  py::dict all;
  each_export([&](const char* name, auto thing) { all[name] = exported(thing, target); });
  return all;
}

PYBIND11_MODULE(SPARSEPOOL_MODULE, module) {
  module.def("bind", bind, py::arg("device"), py::arg("stream"), py::arg("workers"), py::arg("allocate"),
             py::arg("release"));
#ifdef SPARSEPOOL_GPUS
  module.attr("gpus") = SPARSEPOOL_GPUS;
  module.def("device_problem", device_problem);
  module.def("capture_id", capture_id);
#endif
}

}  // namespace sparsepool
