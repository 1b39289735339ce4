// Focal losses, from logits to the reduced loss in one pass. Losses are float32 whatever the logits are.
#pragma once

#include "interface/types.h"

namespace sparsepool {

enum class Reduction { none, sum, mean };

constexpr int kMaxLossPartials = 4096;

struct Losses {
  float* out;  // [items] without a reduction, else one value
  Reduction reduction;
  // [1 + kMaxLossPartials, 3]. The first row gets what the sum was multiplied by and the number of labels
  // past the last class. The others are scratch.
  float* tally;
};

struct LossGrad {
  const float* grad;  // of Losses::out
  Reduction reduction;
  const float* tally;
};

// All that the backward pass needs to know of a row, in place of its softmax.
struct alignas(16) FocalRow {
  int32_t label;     // -1 if the row is ignored
  float label_grad;  // the loss's gradient by the label's logit
  float shift;       // by any other logit x, it is scale * exp(x - shift)
  float scale;
};

// A label past the last class makes its row's loss NaN.
struct SoftmaxFocalLossArgs {
  const void* logits;  // [rows, classes]
  DType dtype;
  int64_t rows;
  int classes;
  const int64_t* labels;  // [rows]
  int64_t ignore_index;
  Floats weight;  // [classes], optional
  float gamma, alpha;
  Losses losses;
  FocalRow* saved;  // [rows], optional
};
void softmax_focal_loss(const SoftmaxFocalLossArgs& args, const Launch& launch);

struct SoftmaxFocalLossGradArgs {
  const void* logits;
  DType dtype;
  int64_t rows;
  int classes;
  const FocalRow* saved;
  LossGrad from;
  void* logits_grad;
};
void softmax_focal_loss_grad(const SoftmaxFocalLossGradArgs& args, const Launch& launch);

struct SigmoidFocalLossArgs {
  const void* logits;  // [items]
  DType dtype;
  int64_t items;
  Floats targets;      // [items], from 0 to 1
  float gamma, alpha;  // a negative alpha weights nothing
  Losses losses;
};
void sigmoid_focal_loss(const SigmoidFocalLossArgs& args, const Launch& launch);

struct SigmoidFocalLossGradArgs {
  const void* logits;
  DType dtype;
  int64_t items;
  Floats targets;
  float gamma, alpha;
  LossGrad from;
  void* logits_grad;
};
void sigmoid_focal_loss_grad(const SigmoidFocalLossGradArgs& args, const Launch& launch);

}  // namespace sparsepool
