// Batch norm over rows, with the residual and the ReLU that follow it.
//
// Each direction is a reduction and then a pass over the rows, so that ranks can exchange sums in between.
// Features are [rows, channels] of `dtype`, and rows may be 0. With a `count` (see real_rows), padding is
// never read, and is written as 0.
#pragma once

#include "interface/types.h"

namespace sparsepool {

// (x - mean) / sqrt(variance + eps) * weight + bias, with the batch's moments if given, else the running
// ones.
struct Norm {
  Floats weight, bias;  // [channels], each optional
  Floats running_mean, running_var;
  float eps;
  float* moments;  // [3, channels]: count, mean, biased variance. All 0 for no rows.
};

// Stays accurate when the mean dwarfs the spread.
struct BatchMomentsArgs {
  const void* features;
  DType dtype;
  int64_t rows;
  const int32_t* count;
  int channels;
  float* moments;  // [3, channels]
};
void batch_moments(const BatchMomentsArgs& args, const Launch& launch);

// If the norm's moments count over one row, its running statistics move towards them (with the unbiased
// variance), and `batches_tracked` goes up by one.
struct TrackMomentsArgs {
  Norm norm;
  int channels;
  int64_t* batches_tracked;
  float momentum;  // negative for the plain average of all batches
};
void track_moments(const TrackMomentsArgs& args, const Launch& launch);

// out = relu(norm(features) + residual). NaN passes the ReLU, as in torch.
struct BatchNormArgs {
  const void* features;
  DType dtype;
  int64_t rows;
  const int32_t* count;
  int channels;
  Norm norm;
  const void* residual;  // optional
  bool relu;
  void* out;
  uint8_t* passed;  // [rows, ceil(channels / 8)], optional: a bit for each value that the ReLU let through
  int64_t* batches_tracked;  // If given, this does the work of `track_moments` too.
  float momentum;
};
void batch_norm(const BatchNormArgs& args, const Launch& launch);

// What both halves of the backward pass read. Below, g is `grad` where the ReLU passed and 0 elsewhere, and
// n is (features - mean) / sqrt(variance + eps).
struct NormBackward {
  const void* grad;  // [rows, grad_pitch]: a slice of a concatenation's gradient needs no copy
  int64_t grad_pitch;
  const void* features;
  DType dtype;
  int64_t rows;
  const int32_t* count;
  int channels;
  Norm norm;
  const uint8_t* passed;  // null without a ReLU, or with `redo_relu`
  bool redo_relu;         // CUDA: there was a ReLU and no residual, so the features tell what passed
};

struct BatchNormSumsArgs {
  float* sums;  // [2, channels]: of g, and of g * n
  NormBackward from;
  Floats bias_grad, weight_grad;  // optional copies of the two sums
};
void batch_norm_sums(const BatchNormSumsArgs& args, const Launch& launch);

struct BatchNormGradArgs {
  const float* sums;  // over all ranks; unread if the norm used its running statistics
  NormBackward from;
  void* features_grad;
  void* residual_grad;  // optional: g
};
void batch_norm_grad(const BatchNormGradArgs& args, const Launch& launch);

// Both halves in one call, for a norm that has nothing to exchange in between. This one fills `norm.moments`.
void whole_batch_norm(const BatchNormArgs& args, const Launch& launch);

struct WholeBatchNormGradArgs {
  void* features_grad;
  void* residual_grad;
  NormBackward from;
  Floats bias_grad, weight_grad;
};
void whole_batch_norm_grad(const WholeBatchNormGradArgs& args, const Launch& launch);

}  // namespace sparsepool
