// Local response normalisation: y[c] = x[c] * (k + alpha * sum(x[j]^2))^-beta, j from c - below to c + above.
//
// Every window is summed afresh. A running sum would carry a huge channel's rounding to all that follow it.
#pragma once

#include "interface/types.h"

namespace sparsepool {

struct ResponseWindow {
  int below, above;  // below <= above
  float k, alpha, beta;
};

// Rows and NHWC have an `inner` of 1. Nothing is empty.
struct ChannelLayout {
  int64_t outer;
  int channels;
  int64_t inner;
};

// The greatest `above` whose window a GPU thread keeps in registers.
constexpr int kMaxRegisterReach = 4;

// Works out y, or with `grad` the gradient by x.
struct LocalResponseNormArgs {
  const void* features;  // [outer, channels, inner], as are the other tensors
  DType dtype;
  ChannelLayout layout;
  ResponseWindow window;
  const void* grad;  // of y, optional
  void* out;
  float* pulls;  // scratch for the gradient on a GPU, past kMaxRegisterReach
};
void local_response_norm(const LocalResponseNormArgs& args, const Launch& launch);

}  // namespace sparsepool
