// Convolution over a table, and its weight gradient over pair lists. Sums are float32.
//
// A pitch is given as the channel count. CUDA pads the rows for itself.
#pragma once

#include "interface/batch_norm.h"
#include "interface/rules.h"

namespace sparsepool {

// The best instructions that a GPU may use. The CPU ignores it.
struct Instructions {
  bool wgmma;
  int capability;  // of the card to plan for, such as 86; 0 for the card itself
};

// What happens to a sum on its way out: relu(norm(sum + bias) + residual).
struct Epilogue {
  Floats bias;           // [out_channels], optional
  Norm norm;             // with running statistics; absent if it has none
  const void* residual;  // [slots, out_channels], optional
  bool relu;
};

// How many elements apart a weight's output channels, offsets and input channels lie.
struct WeightStrides {
  int64_t out, offset, in;
};

// On a GPU, the last channels of the features may lie in a matrix of their own, so that a concatenation need
// not be stored. The channels before them are then a multiple of 8.
struct Tail {
  const void* features;  // [rows, pitch]
  int pitch;
};

// out[row] = epilogue(sum over offsets k of W[k] * features[neighbor of row under k]).
// The input gradient is the same sum over the reverse table, with the weight's channels swapped.
struct ConvArgs {
  const void* features;  // [rows, pitch - tail.pitch]
  DType dtype;           // of features, out and the residual
  int64_t rows;
  int pitch;
  Tail tail;  // optional
  int in_channels, out_channels;
  Floats weight;  // [out_channels, offsets, in_channels], rounded to `dtype` before use
  WeightStrides strides;
  bool flip;    // offset k of the table is offset (offsets - 1 - k) of the weight
  Table table;  // slots > 0
  Epilogue epilogue;
  bool tf32;  // whether a GPU may round float32 so
  Instructions instructions;
  void* out;  // [slots, out_channels]
};
void conv(const ConvArgs& args, const Launch& launch);

// weight_grad[:, k, :] = sum over the pairs of offset k of outer(grad[output], features[input]).
struct ConvWeightGradArgs {
  const void* features;  // [rows, pitch - tail.pitch]
  const void* grad;      // [grad_rows, grad_pitch]
  DType dtype;
  int64_t rows, grad_rows;
  int pitch, grad_pitch;
  Tail tail;  // optional
  int in_channels, out_channels;
  Pairs pairs;
  bool tf32;
  Instructions instructions;
  Floats weight_grad;  // [out_channels, offsets, in_channels]
};
void conv_weight_grad(const ConvWeightGradArgs& args, const Launch& launch);

}  // namespace sparsepool
