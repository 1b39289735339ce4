// The focal losses' arithmetic, the same on every device.
#pragma once

#include <cfloat>

#include "common/exponential.h"
#include "interface/focal_loss.h"

namespace sparsepool {

struct Focal {
  Real loss;
  Real slope;  // by the logit
};

// Both probabilities come from the smaller one's odds, so that neither is 1 minus a number near 1.
HOST_DEVICE Focal binary_focal(Real logit, Real target, float gamma, Real weight) {
  const auto positive = logit > 0.f;
  const Real odds = fast_exp(positive ? -logit : logit);
  const Real likely = fast_reciprocal(1.f + odds), unlikely = odds * likely;
  const Real yes = positive ? likely : unlikely, no = positive ? unlikely : likely;
  const Real entropy = fast_log1p(odds) + logit * (positive ? 1.f - target : -target);
  const Real too_high = yes * (1.f - target), too_low = no * target;
  const Real miss = too_high + too_low < FLT_MIN ? FLT_MIN : too_high + too_low;
  const Real focus = weight * fast_exp2(gamma * fast_log2(miss));
  const Real miss_slope = yes * no * fast_reciprocal(miss) * (1.f - 2.f * target);  // of log(miss)
  const Real focus_term = odds > 0.f ? gamma * entropy * miss_slope : 0.f;          // entropy may be infinite
  return {focus * entropy, focus * (too_high - too_low + focus_term)};
}

HOST_DEVICE Focal sigmoid_focal(Real logit, Real target, float gamma, float alpha) {
  const float of_zero = alpha < 0 ? 1 : 1 - alpha, of_one = alpha < 0 ? 1 : alpha;
  return binary_focal(logit, target, gamma, of_one * target + of_zero * (1.f - target));
}

// A softmax's loss is the binary one of "any other class", whose logit follows from theirs: their greatest is
// `shift`, and exp(x - shift) sums to `sum` over them. With none that is finite, the sum is 0.
HOST_DEVICE Focal softmax_focal(Real label_logit, Real shift, Real sum, float gamma, Real weight) {
  const Real others = shift - label_logit + kLn2 * fast_log2(sum);
  return binary_focal(others < -FLT_MAX ? -FLT_MAX : others, Real{}, gamma, weight);
}

// FocalRow::scale
HOST_DEVICE Real scale_of_others(const Focal& focal, Real sum) {
  return sum > 0.f ? focal.slope * fast_reciprocal(sum) : focal.slope;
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
  losses.tally[0] = static_cast<float>(1 / divisor);
  losses.tally[1] = static_cast<float>(total.past_last);
}

HOST_DEVICE float grad_of_item(const LossGrad& from, int64_t item) {
  return from.reduction == Reduction::none ? from.grad[item] : from.grad[0] * from.tally[0];
}

}  // namespace sparsepool
