// What a norm does to one channel. Backward must get the very bits that forward did, to redo the ReLU.
#pragma once

#include "cuda/numeric.cuh"
#include "interface/batch_norm.h"

namespace sparsepool {

// On a small matrix, a kernel's time is a chain of waits. This takes the norm's vectors out of the chain.
__device__ __forceinline__ void prefetch(const Norm& norm, int channel) {
  for (const Floats& vector : {norm.weight, norm.bias, norm.running_mean, norm.running_var}) {
    const char* value =
        static_cast<char*>(vector.data) + channel * (vector.dtype == DType::float32 ? 4ll : 2ll);
    if (vector && channel >= 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(value));
  }
}

struct Moments {
  float count, mean, variance;

  // Running statistics have no count.
  __device__ static Moments of(const Norm& norm, int64_t channels, int channel) {
    if (!norm.moments) return {0, read(norm.running_mean, channel), read(norm.running_var, channel)};
    return {norm.moments[channel], norm.moments[channels + channel], norm.moments[2 * channels + channel]};
  }
  __device__ void store(float* moments, int64_t channels, int channel) const {
    moments[channel] = count, moments[channels + channel] = mean, moments[2 * channels + channel] = variance;
  }
  __device__ float inverse_deviation(const Norm& norm) const { return 1 / sqrtf(variance + norm.eps); }
};

struct Normalizer {
  float mean, scale, bias;

  __device__ static Normalizer of(const Norm& norm, const Moments& moments, int channel) {
    const float scale = moments.inverse_deviation(norm) * (norm.weight ? read(norm.weight, channel) : 1);
    return {moments.mean, scale, norm.bias ? read(norm.bias, channel) : 0};
  }
  __device__ float operator()(float x) const { return fmaf(x - mean, scale, bias); }
};

}  // namespace sparsepool
