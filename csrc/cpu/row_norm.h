// The steps that a batch norm and a convolution's epilogue take on one row of floats.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/numeric.h"
#include "interface/batch_norm.h"

namespace sparsepool {

// A norm as (x - mean) * scale + shift; an absent one changes nothing. Folding the mean into the shift would
// lose the digits of a small spread around a large mean.
struct RowNorm {
  std::vector<float> mean, inverse_deviation, scale, shift;

  RowNorm(const Norm& norm, int channels)
      : mean(channels, 0), inverse_deviation(channels, 1), scale(channels, 1), shift(channels, 0) {
    if (!norm.moments && !norm.running_mean) return;
    for (int c = 0; c < channels; ++c) {
      const float variance = norm.moments ? norm.moments[2 * channels + c] : read(norm.running_var, c);
      mean[c] = norm.moments ? norm.moments[channels + c] : read(norm.running_mean, c);
      inverse_deviation[c] = 1 / std::sqrt(variance + norm.eps);
      scale[c] = inverse_deviation[c] * (norm.weight ? read(norm.weight, c) : 1);
      if (norm.bias) shift[c] = read(norm.bias, c);
    }
  }

  void apply(float* __restrict row) const {
    for (size_t c = 0; c < mean.size(); ++c) row[c] = (row[c] - mean[c]) * scale[c] + shift[c];
  }
};

template <typename T>
void add_row(const T* __restrict other, int channels, float* __restrict row) {
  for (int c = 0; c < channels; ++c) row[c] += other[c];
}

inline bool passes_relu(float value) { return !(value <= 0); }  // NaN does

inline void apply_relu(float* row, int channels) {
  for (int c = 0; c < channels; ++c) row[c] = passes_relu(row[c]) ? row[c] : 0;
}

}  // namespace sparsepool
