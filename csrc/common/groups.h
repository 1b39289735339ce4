// One value of a grouped convolution, shared by the CPU and CUDA.
#pragma once

#include "common/table.h"
#include "interface/groups.h"

namespace sparsepool {

// `read` is the backend's.
template <typename T, typename Read>
HOST_DEVICE void separate_value(const SeparateGroupsArgs& args, int64_t slot, int64_t channel, Read read) {
  const Table& table = args.table;
  T& out =
      static_cast<T*>(args.out)[row_of(table, slot) * int64_t{args.groups} * args.group_outputs + channel];
  if (const float value = out; value - value == 0) return;
  float sum = 0;
  for (int offset = 0; offset < table.offsets; ++offset) {
    const int64_t row = is_used(table, offset, slot) ? neighbor_of(table, offset, slot) : -1;
    if (row < 0) continue;
    const T* inputs = static_cast<const T*>(args.features) +
                      (row * args.groups + channel / args.group_outputs) * args.group_inputs;
    const int64_t first = channel * table.offsets + (args.flip ? table.offsets - 1 - offset : offset);
    for (int i = 0; i < args.group_inputs; ++i) {
      sum += float(T(read(args.weight, first * args.group_inputs + i))) * float(inputs[i]);
    }
  }
  out = args.bias ? sum + read(args.bias, channel) : sum;
}

}  // namespace sparsepool
