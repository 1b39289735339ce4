// Batch norm's gradients.
#include "cuda/batch_norm/line.cuh"
#include "cuda/batch_norm/strip.cuh"

namespace sparsepool {
namespace {

constexpr int kThreadsForSums = 768, kThreadsForGrad = 512;  // what their registers allow

// Calls use(row, grad, x) for a thread's rows, where `grad` has been through the ReLU.
template <int kBytesAhead, typename S, typename Lines, typename Use>
__device__ void for_each_gradient(const S& strip, const NormBackward& from, const Lines& line, bool backwards,
                                  Use use) {
  struct Row {
    typename S::Values grad, x;
    uint32_t passed;
  };
  strip.template for_each_row<kBytesAhead / sizeof(typename S::Values)>(
      from.rows, backwards,
      [&](int64_t row) {
        return Row{strip.load(from.grad, row, from.grad_pitch), strip.load(from.features, row),
                   from.passed ? from.passed[strip.byte_of_bits(row)] : 0xffu};
      },
      [&](int64_t row, const Row& in) {
        float grad[kEight];
        for (int i = 0; i < kEight; ++i) {
          const bool stopped = from.redo_relu ? line[i](in.x[i]) <= 0 : !(in.passed >> i & 1);
          grad[i] = stopped ? 0.f : in.grad[i];
        }
        use(row, grad, in.x);
      });
}

template <typename S>
__global__ void __launch_bounds__(kThreadsForSums, 1)
    sum_gradients(const __grid_constant__ NormBackward from, Partials partials) {
  await_predecessor();
  const S strip(from.channels);
  Line tended{}, line[kEight];
  if (const int channel = strip.tended_channel(); channel >= 0) {
    tended = Line::of(from.norm, Moments::of(from.norm, from.channels, channel), channel);
  }
  strip.share(tended, line);
  float sums[2][kEight] = {};
  for_each_gradient<32>(strip, from, line, false, [&](int64_t, const auto& grad, const auto& x) {
    for (int i = 0; i < kEight; ++i) sums[0][i] += grad[i], sums[1][i] += grad[i] * (x[i] - line[i].mean);
  });
  strip.store_partial(partials, sums);
}

// The tended channel's two sums. The first row of blocks stores them as the gradients of bias and weight.
template <typename S, typename Args>
__device__ float2 finish_sums(const S& strip, const Args& args, const Partials& partials) {
  const NormBackward& from = args.from;
  const int channel = strip.tended_channel();
  const Moments moments = channel >= 0 ? Moments::of(from.norm, from.channels, channel) : Moments{};
  float2 sums = strip.add_partials(partials);
  if (from.rows) sums.y *= moments.inverse_deviation(from.norm);
  if (blockIdx.y == 0 && channel >= 0) {
    if (args.bias_grad) write(args.bias_grad, channel, sums.x);
    if (args.weight_grad) write(args.weight_grad, channel, sums.y);
  }
  return sums;
}

__global__ void __launch_bounds__(kThreadsForGrad, 1)
    store_sums(const __grid_constant__ BatchNormSumsArgs args, Partials partials) {
  await_predecessor();
  const Strip<float, false> strip(args.from.channels);
  const float2 sums = finish_sums(strip, args, partials);
  if (const int64_t channel = strip.tended_channel(); channel >= 0) {
    args.sums[channel] = sums.x, args.sums[args.from.channels + channel] = sums.y;
  }
}

struct Slope : Line {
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
  float2 sums{};
  if (partials) sums = finish_sums(strip, args, partials);
  Slope tended{}, line[kEight];
  if (const int64_t channel = strip.tended_channel(); channel >= 0) {
    const Moments moments = Moments::of(from.norm, from.channels, channel);
    tended = {Line::of(from.norm, moments, channel), 0, 0};
    if (from.norm.moments) {
      if (!partials) sums = {joined[channel], joined[from.channels + channel]};
      tended.mean_grad = sums.x / moments.count;
      tended.slope = sums.y / moments.count * moments.inverse_deviation(from.norm);
    }
  }
  strip.share(tended, line);
  for_each_gradient<64>(strip, from, line, true, [&](int64_t row, const auto& grad, const auto& x) {
    float out[kEight];
    for (int i = 0; i < kEight; ++i) {
      out[i] = (grad[i] - line[i].mean_grad - (x[i] - line[i].mean) * line[i].slope) * line[i].scale;
    }
    strip.store(args.features_grad, row, out);
    if (args.residual_grad) strip.store(args.residual_grad, row, grad);
  });
}

bool has_whole_strips(const NormBackward& from) {
  return is_whole(from.channels, from.features) && is_whole(from.grad_pitch, from.grad);
}

Partials start_sums(const NormBackward& from, const Launch& launch) {
  const Grid grid = grid_over(from.rows, from.channels, kThreadsForSums, launch);
  const Partials partials = Partials::of(grid, launch);
  with_strip(from.dtype, has_whole_strips(from),
             [&](auto strip) { start(sum_gradients<STRIP(strip)>, grid, launch, from, partials); });
  return partials;
}

void start_grad(const WholeBatchNormGradArgs& args, const Partials& partials, const float* joined,
                const Launch& launch) {
  const Grid grid = grid_over(args.from.rows, args.from.channels, kThreadsForGrad, launch);
  with_strip(args.from.dtype, has_whole_strips(args.from),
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
