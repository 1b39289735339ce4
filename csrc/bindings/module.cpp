// The Python module of one backend. Each kernel becomes `name(device, stream, workers, *fields)`.
#include "bindings/scratch.h"
#include "bindings/unpack.h"
#include "interface/active_pooling.h"
#include "interface/batch_norm.h"
#include "interface/conv.h"
#include "interface/depthwise.h"
#include "interface/device.h"
#include "interface/focal_loss.h"
#include "interface/local_response_norm.h"
#include "interface/pooling.h"
#include "interface/psa_mask.h"
#include "interface/rules.h"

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

template <typename Result, typename Args>
void bind(py::module_& module, const char* name, Result (*kernel)(const Args&, const Launch&)) {
  module.def(name, [kernel](int device, uintptr_t stream, int workers, const py::args& fields) {
    const auto args = unpack<Args>(fields);
    CallScratch scratch(stream);
    const py::gil_scoped_release unlocked;
    const DeviceGuard guard(device);
    return kernel(args, Launch{device, reinterpret_cast<void*>(stream), workers, &scratch});
  });
}

#define BIND(kernel) bind(module, #kernel, kernel)

PYBIND11_MODULE(SPARSEPOOL_MODULE, module) {
  BIND(sort_sites);
  BIND(reach_sites);
  BIND(find_neighbors);
  BIND(list_pairs);
  BIND(active_pooling);
  BIND(spread_groups);
  BIND(read_pooling_table);
  BIND(softmax_focal_loss);
  BIND(softmax_focal_loss_grad);
  BIND(sigmoid_focal_loss);
  BIND(sigmoid_focal_loss_grad);
  BIND(local_response_norm);
  BIND(psa_mask);
  BIND(batch_moments);
  BIND(batch_norm);
  BIND(batch_norm_sums);
  BIND(batch_norm_grad);
  BIND(whole_batch_norm);
  BIND(whole_batch_norm_grad);
  BIND(conv);
  BIND(conv_weight_grad);
  BIND(depthwise);
  BIND(depthwise_weight_grad);
  BIND(pooling);
  BIND(pooling_grad);
#ifdef SPARSEPOOL_GPUS
  BIND(cut_into_tiles);
  module.attr("gpus") = SPARSEPOOL_GPUS;
  module.def("device_problem", device_problem);
#endif
}

}  // namespace sparsepool
