// Local response normalisation's arithmetic, the same on every device.
#pragma once

#include "common/exponential.h"
#include "interface/local_response_norm.h"

namespace sparsepool {

// One channel, given the sum of squares in its window.
struct Response {
  Real base, gain;  // y = x * gain

  HOST_DEVICE Response(const ResponseWindow& window, Real squares)
      : base(window.k + window.alpha * squares), gain(fast_exp2(-window.beta * fast_log2(base))) {}

  // What the channel's gradient passes to each x in its window, up to a factor.
  HOST_DEVICE Real pull(Real x, Real grad) const { return grad * gain * (x * fast_reciprocal(base)); }
};

// `direct` is grad * gain. `pulls` sums over the channels whose window holds x: the mirror image of its own.
HOST_DEVICE Real response_grad(const ResponseWindow& window, Real x, Real direct, Real pulls) {
  return direct - 2 * window.alpha * window.beta * x * pulls;
}

}  // namespace sparsepool
