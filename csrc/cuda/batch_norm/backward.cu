// Batch norm's gradients.
#include "cuda/batch_norm/coefficients.cuh"
#include "cuda/batch_norm/strip.cuh"

namespace sparsepool {
namespace {

constexpr int kThreadsForSums = 768, kThreadsForGrad = 512;  // what their registers allow

// Calls use(row, grad, x) for a thread's rows, where `grad` has been through the ReLU.
template <int kBytesAhead, typename S, typename Normalizers, typename Use>
__device__ void for_each_gradient(const S& strip, const NormBackward& from, const Normalizers& of_channel,
                                  bool backwards, Use use) {
  struct Row {
    typename S::Values grad, x;
    uint32_t passed;
  };
  strip.template for_each_row<kBytesAhead / sizeof(typename S::Values)>(
      real_rows(from.rows, from.count), backwards,
      [&](int64_t row) {
        return Row{strip.load(from.grad, row, from.grad_pitch), strip.load(from.features, row),
                   from.passed ? from.passed[strip.byte_of_bits(row)] : 0xffu};
      },
      [&](int64_t row, const Row& in) {
        float grad[kStripWidth];
        for (int i = 0; i < kStripWidth; ++i) {
          const bool stopped = from.redo_relu ? of_channel[i](in.x[i]) <= 0 : !(in.passed >> i & 1);
          grad[i] = stopped ? 0.f : in.grad[i];
        }
        use(row, grad, in.x);
      });
}

template <typename S>
__global__ void __launch_bounds__(kThreadsForSums, 1)
    sum_gradients(const __grid_constant__ NormBackward from, Partials partials) {
  const S strip(from.channels);
  prefetch(from.norm, strip.assigned_channel());
  await_predecessor();
  Normalizer assigned{}, of_channel[kStripWidth];
  if (const int channel = strip.assigned_channel(); channel >= 0) {
    assigned = Normalizer::of(from.norm, Moments::of(from.norm, from.channels, channel), channel);
  }
  strip.broadcast(assigned, of_channel);
  float sums[2][kStripWidth] = {};
  for_each_gradient<32>(strip, from, of_channel, false, [&](int64_t, const auto& grad, const auto& x) {
    for (int i = 0; i < kStripWidth; ++i)
      sums[0][i] += grad[i], sums[1][i] += grad[i] * (x[i] - of_channel[i].mean);
  });
  strip.store_partial(partials, sums);
}

// The assigned channel's two sums. The first row of blocks stores them as the gradients of bias and weight.
template <typename S, typename Args>
__device__ float2 finish_sums(const S& strip, const Args& args, const Partials& partials) {
  const NormBackward& from = args.from;
  const int channel = strip.assigned_channel();
  const Moments moments = channel >= 0 ? Moments::of(from.norm, from.channels, channel) : Moments{};
  float2 sums = strip.add_partials(partials);
  if (real_rows(from.rows, from.count)) sums.y *= moments.inverse_deviation(from.norm);
  if (blockIdx.y == 0 && channel >= 0) {
    if (args.bias_grad) write(args.bias_grad, channel, sums.x);
    if (args.weight_grad) write(args.weight_grad, channel, sums.y);
  }
  return sums;
}

__global__ void __launch_bounds__(kThreadsForGrad, 1)
    store_sums(const __grid_constant__ BatchNormSumsArgs args, Partials partials) {
  await_predecessor();
  const Strip<float, 1> strip(args.from.channels);
  const float2 sums = finish_sums(strip, args, partials);
  if (const int64_t channel = strip.assigned_channel(); channel >= 0) {
    args.sums[channel] = sums.x, args.sums[args.from.channels + channel] = sums.y;
  }
}

struct Backpropagator : Normalizer {
  float mean_grad, slope;  // what the gradient loses through the moments
};

// The sums come from the partials or, without those, are `joined`.
template <typename S>
__global__ void __launch_bounds__(kThreadsForGrad, 1)
    differentiate(const __grid_constant__ WholeBatchNormGradArgs args, Partials partials,
                  const float* joined) {
  await_predecessor();
  const NormBackward& from = args.from;
  const S strip(from.channels);
  strip.clear_padding(args.features_grad, from.rows, from.count);
  strip.clear_padding(args.residual_grad, from.rows, from.count);
  float2 sums{};
  if (partials) sums = finish_sums(strip, args, partials);
  Backpropagator assigned{}, of_channel[kStripWidth];
  if (const int64_t channel = strip.assigned_channel(); channel >= 0) {
    const Moments moments = Moments::of(from.norm, from.channels, channel);
    assigned = {Normalizer::of(from.norm, moments, channel), 0, 0};
    if (from.norm.moments) {
      if (!partials) sums = {joined[channel], joined[from.channels + channel]};
      assigned.mean_grad = sums.x / moments.count;
      assigned.slope = sums.y / moments.count * moments.inverse_deviation(from.norm);
    }
  }
  strip.broadcast(assigned, of_channel);
  for_each_gradient<64>(strip, from, of_channel, true, [&](int64_t row, const auto& grad, const auto& x) {
    float out[kStripWidth];
    for (int i = 0; i < kStripWidth; ++i) {
      out[i] = (grad[i] - of_channel[i].mean_grad - (x[i] - of_channel[i].mean) * of_channel[i].slope) *
               of_channel[i].scale;
    }
    strip.store(args.features_grad, row, out);
    if (args.residual_grad) strip.store(args.residual_grad, row, grad);
  });
}

int vector_width_of(const NormBackward& from) {
  return std::min(vector_width(from.channels, from.features), vector_width(from.grad_pitch, from.grad));
}

Partials start_sums(const NormBackward& from, const Launch& launch) {
  const Grid grid = grid_over(from.rows, from.channels, kThreadsForSums, launch);
  const Partials partials = Partials::of(grid, launch);
  with_strip(from.dtype, vector_width_of(from),
             [&](auto strip) { start(sum_gradients<STRIP(strip)>, grid, launch, from, partials); });
  return partials;
}

void start_grad(const WholeBatchNormGradArgs& args, const Partials& partials, const float* joined,
                const Launch& launch) {
  const Grid grid = grid_over(args.from.rows, args.from.channels, kThreadsForGrad, launch);
  with_strip(args.from.dtype, vector_width_of(args.from),
             [&](auto strip) { start(differentiate<STRIP(strip)>, grid, launch, args, partials, joined); });
}

}  // namespace

void batch_norm_sums(const BatchNormSumsArgs& args, const Launch& launch) {
  const Partials partials = start_sums(args.from, launch);
  start(store_sums, grid_over(0, args.from.channels, kThreadsForGrad, launch), launch, args, partials);
}

void batch_norm_grad(const BatchNormGradArgs& args, const Launch& launch) {
  start_grad({args.features_grad, args.residual_grad, args.from}, {}, args.sums, launch);
}

void whole_batch_norm_grad(const WholeBatchNormGradArgs& args, const Launch& launch) {
  start_grad(args, start_sums(args.from, launch), nullptr, launch);
}

}  // namespace sparsepool
