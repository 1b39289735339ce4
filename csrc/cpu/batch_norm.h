// What batch norm shares with a convolution's epilogue.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/vector.h"
#include "interface/batch_norm.h"

namespace sparsepool {

// A float for each channel, padded to whole vectors.
inline std::vector<float> per_channel(int channels, float value = 0) {
  return std::vector<float>(round_up(channels, kLanes), value);
}

// A norm as (x - mean) * scale + shift; an absent one changes nothing. Folding the mean into the shift would
// lose the digits of a small spread around a large mean.
struct Normalizer {
  std::vector<float> mean, inverse_deviation, scale, shift;

  Normalizer(const Norm& norm, int channels)
      : mean(per_channel(channels)),
        inverse_deviation(per_channel(channels, 1)),
        scale(per_channel(channels, 1)),
        shift(per_channel(channels)) {
    if (!norm.moments && !norm.running_mean) return;
    for (int c = 0; c < channels; ++c) {
      const float variance = norm.moments ? norm.moments[2 * channels + c] : read(norm.running_var, c);
      mean[c] = norm.moments ? norm.moments[channels + c] : read(norm.running_mean, c);
      inverse_deviation[c] = 1 / std::sqrt(variance + norm.eps);
      scale[c] = inverse_deviation[c] * (norm.weight ? read(norm.weight, c) : 1);
      if (norm.bias) shift[c] = read(norm.bias, c);
    }
  }

  // Each takes the channels from `c` on.
  Vector apply(Vector x, int c) const { return (x - load(&mean[c])) * load(&scale[c]) + load(&shift[c]); }
  Vector standardize(Vector x, int c) const { return (x - load(&mean[c])) * load(&inverse_deviation[c]); }
};

inline Mask passes_relu(Vector x) { return ~(x <= 0); }  // NaN does
inline Vector relu(Vector x) { return keep(passes_relu(x), x); }

}  // namespace sparsepool
