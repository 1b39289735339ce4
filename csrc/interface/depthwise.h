// Convolution with a group for each channel. Sums are float32.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

// out[row, c] = bias[c] + sum over offsets k of weight[c, k] * features[neighbor of row under k, c].
// The input gradient is the same sum over the reverse table.
struct DepthwiseArgs {
  const void* features;  // [input rows, channels]
  DType dtype;           // of features and out
  int channels;
  Table table;    // not cut into tiles
  Floats weight;  // [channels, offsets], rounded to `dtype` before use
  bool flip;      // offset k of the table is offset (offsets - 1 - k) of the weight
  Floats bias;    // [channels], optional
  void* out;      // [slots, channels]
};
void depthwise(const DepthwiseArgs& args, const Launch& launch);

// out[c, k] = sum over rows of grad[row, c] * features[neighbor of row under k, c].
struct DepthwiseWeightGradArgs {
  const void* features;  // [input rows, channels]
  const void* grad;      // [slots, channels]
  DType dtype;
  int channels;
  Table table;  // not cut into tiles
  Floats out;   // [channels, offsets]
};
void depthwise_weight_grad(const DepthwiseWeightGradArgs& args, const Launch& launch);

}  // namespace sparsepool
