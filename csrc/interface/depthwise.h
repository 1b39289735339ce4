// Convolution with a group for each channel. Sums are float32.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

// out[row, c] = bias[c] + sum over offsets k of weight[k, c] * features[neighbor of row under k, c].
// The input gradient is the same sum over the reverse table.
struct DepthwiseArgs {
  const void* features;  // [input rows, channels]
  DType dtype;           // of features, weight and out
  int channels;
  Table table;         // not cut into tiles
  const void* weight;  // [offsets, channels], on a multiple of 16 bytes
  const float* bias;   // [channels], optional, on a multiple of 16 bytes
  void* out;           // [slots, channels]
};
void depthwise(const DepthwiseArgs& args, const Launch& launch);

// The slots are cut into pieces of this many, which are dealt out to the parts in turn.
constexpr int kDepthwisePiece = 1024;

// partials[part, k, c] = sum over the part's rows of grad[row, c] * features[neighbor of row under k, c].
struct DepthwiseWeightGradArgs {
  const void* features;  // [input rows, channels]
  const void* grad;      // [slots, channels]
  DType dtype;
  int channels;
  Table table;  // not cut into tiles
  int parts;
  float* partials;  // [parts, offsets, channels]
};
void depthwise_weight_grad(const DepthwiseWeightGradArgs& args, const Launch& launch);

}  // namespace sparsepool
