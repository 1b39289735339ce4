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

// The kernels read the weight as [offsets, channels], in the table's order. Where element i of that lies.
HOST_DEVICE int64_t weight_index(const DepthwiseArgs& args, int64_t i) {
  const int offsets = args.table.offsets, offset = i / args.channels;
  return i % args.channels * offsets + (args.flip ? offsets - 1 - offset : offset);
}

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
