// The focal losses' arithmetic, the same on every device.
#pragma once

#include <cfloat>

#include "common/exponential.h"
#include "interface/focal_loss.h"

namespace sparsepool {

struct Focal {
  float loss;
  float slope;  // by the logit
};

// Both probabilities come from the smaller one's odds, so that neither is 1 minus a number near 1.
HOST_DEVICE Focal binary_focal(float logit, float target, float gamma, float weight) {
  const float odds = fast_exp(-fabsf(logit)), likely = fast_reciprocal(1 + odds), unlikely = odds * likely;
  const float yes = logit > 0 ? likely : unlikely, no = logit > 0 ? unlikely : likely;
  const float entropy = fast_log1p(odds) + logit * (logit > 0 ? 1 - target : -target);
  const float too_high = yes * (1 - target), too_low = no * target;
  const float miss = too_high + too_low < FLT_MIN ? FLT_MIN : too_high + too_low;
  const float focus = weight * fast_exp2(gamma * fast_log2(miss));
  const float miss_slope = yes * no * fast_reciprocal(miss) * (1 - 2 * target);  // of log(miss)
  const float focus_term = odds > 0 ? gamma * entropy * miss_slope : 0;          // entropy may be infinite
  return {focus * entropy, focus * (too_high - too_low + focus_term)};
}

HOST_DEVICE Focal sigmoid_focal(float logit, float target, float gamma, float alpha) {
  return binary_focal(logit, target, gamma, alpha < 0 ? 1 : alpha * target + (1 - alpha) * (1 - target));
}

// A softmax's loss is the binary one of "any other class", whose logit follows from theirs: their greatest is
// `shift`, and exp(x - shift) sums to `sum` over them. With none that is finite, the sum is 0.
HOST_DEVICE Focal softmax_focal(float label_logit, float shift, float sum, float gamma, float weight) {
  const float others = shift - label_logit + kLn2 * fast_log2(sum);
  return binary_focal(others < -FLT_MAX ? -FLT_MAX : others, 0, gamma, weight);
}

HOST_DEVICE FocalRow focal_row(int label, float shift, float sum, float slope) {
  return {label, -slope, shift, sum > 0 ? slope * fast_reciprocal(sum) : slope};
}

// What a label means for its row. One past the last class counts as class 0 with a weight of NaN.
struct Label {
  int index;  // -1 if ignored
  bool past_last;

  HOST_DEVICE Label(const SoftmaxFocalLossArgs& args, int64_t label) {
    const bool ignored = label < 0 || label == args.ignore_index;
    past_last = !ignored && label >= args.classes;
    index = ignored ? -1 : past_last ? 0 : static_cast<int>(label);
  }
};

template <typename Number>
struct Tally {
  Number loss, counted, past_last;

  template <typename Other>
  HOST_DEVICE void operator+=(const Tally<Other>& other) {
    loss += other.loss;
    counted += other.counted;
    past_last += other.past_last;
  }
};

HOST_DEVICE Tally<float>* partials_of(const Losses& losses) {
  return reinterpret_cast<Tally<float>*>(losses.tally) + 1;
}

HOST_DEVICE void write_total(const Losses& losses, const Tally<double>& total) {
  const double divisor = losses.reduction == Reduction::mean && total.counted > 0 ? total.counted : 1;
  if (losses.reduction != Reduction::none) *losses.out = static_cast<float>(total.loss / divisor);
  losses.tally[0] = static_cast<float>(divisor);
  losses.tally[1] = static_cast<float>(total.past_last);
}

HOST_DEVICE float grad_of_item(const LossGrad& from, int64_t item) {
  return from.reduction == Reduction::none ? from.grad[item] : from.grad[0] * fast_reciprocal(from.tally[0]);
}

// An ignored row gets 0 even if its logits are not finite.
HOST_DEVICE float softmax_focal_grad(const FocalRow& row, int index, float logit, float grad) {
  const float other_grad = row.scale * fast_exp(logit - row.shift);
  const float value = grad * (index == row.label ? row.label_grad : other_grad);
  return row.label < 0 ? 0 : value;
}

}  // namespace sparsepool
