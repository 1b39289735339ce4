// Narrow groups run several at a time, as one convolution whose weight has their blocks on its diagonal.
// The zeros between the blocks would carry a NaN or an infinity from one group into the others.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

// Sums each value of `out` that is not finite again, from its own group's inputs alone.
struct SeparateGroupsArgs {
  const void* features;  // [input rows, groups * group_inputs]
  DType dtype;           // of features and out
  int groups, group_inputs, group_outputs;
  Floats weight;  // [groups * group_outputs, offsets, group_inputs], rounded to `dtype` before use
  bool flip;      // offset k of the table is offset (offsets - 1 - k) of the weight
  Floats bias;    // [groups * group_outputs], optional
  Table table;
  void* out;  // [slots, groups * group_outputs]
};
void separate_groups(const SeparateGroupsArgs& args, const Launch& launch);

}  // namespace sparsepool
