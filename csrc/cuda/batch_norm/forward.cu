// Batch norm: the moments, the running statistics and the output.
#include "cuda/batch_norm/coefficients.cuh"
#include "cuda/batch_norm/strip.cuh"
#include "cuda/cooperative.cuh"

namespace sparsepool {
namespace {

constexpr int64_t kSmallMatrix = 1 << 24;  // values

// Sums are taken around a typical value, so that squares of the mean never arise. The median of three rows
// is typical even if one of them is not.
template <typename S>
__device__ float typical_value(const S& strip, const BatchMomentsArgs& args) {
  const int channel = strip.assigned_channel();
  const int64_t rows = real_rows(args.rows, args.count);
  if (channel < 0 || rows == 0) return 0;
  const auto* column = static_cast<const typename S::T*>(args.features) + channel;
  const float a = column[0], b = column[rows / 2 * args.channels];
  const float c = column[(rows - 1) * args.channels];
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// It comes before `track_statistics`, which reads the number for every channel.
__device__ void count_batch(int64_t* batches_tracked, float rows) {
  if (batches_tracked && rows > 1) ++*batches_tracked;
}

template <typename S>
__device__ __forceinline__ void sum_own_rows(const S& strip, const BatchMomentsArgs& args,
                                             const Partials& partials, int64_t* batches_tracked) {
  float typical[kStripWidth], sums[2][kStripWidth] = {};
  strip.broadcast(typical_value(strip, args), typical);
  strip.template for_each_row<8 / sizeof(typename S::T)>(
      real_rows(args.rows, args.count), false, [&](int64_t row) { return strip.load(args.features, row); },
      [&](int64_t, const auto& x) {
        for (int i = 0; i < kStripWidth; ++i) {
          const float away = x[i] - typical[i];
          sums[0][i] += away, sums[1][i] += away * away;
        }
      });
  strip.store_partial(partials, sums);
  if (blockIdx.y == 0 && strip.assigned_channel() == 0)
    count_batch(batches_tracked, real_rows(args.rows, args.count));
}

template <typename S>
__global__ void __launch_bounds__(kMostThreads, 1)
    sum_moments(const __grid_constant__ BatchMomentsArgs args, Partials partials, int64_t* batches_tracked) {
  await_predecessor();
  sum_own_rows(S(args.channels), args, partials, batches_tracked);
}

// The assigned channel's moments, which the first row of blocks also stores.
template <typename S>
__device__ Moments finish_moments(const S& strip, const BatchMomentsArgs& args, const Partials& partials) {
  const float typical = typical_value(strip, args), count = real_rows(args.rows, args.count);
  const float2 sums = strip.add_partials(partials);
  const float away = sums.x / fmaxf(count, 1);
  const Moments moments{count, typical + away, max_or_nan(fmaf(-away, away, sums.y / fmaxf(count, 1)), 0)};
  if (blockIdx.y == 0 && strip.assigned_channel() >= 0) {
    moments.store(args.moments, args.channels, strip.assigned_channel());
  }
  return moments;
}

template <typename S>
__global__ void __launch_bounds__(kMostThreads, 1)
    store_moments(const __grid_constant__ BatchMomentsArgs args, Partials partials) {
  await_predecessor();
  finish_moments(S(args.channels), args, partials);
}

template <typename Args>
__device__ void track_statistics(const Args& args, const Moments& moments, int channel) {
  if (moments.count <= 1) return;
  const float share = args.momentum >= 0 ? args.momentum : 1.f / *args.batches_tracked;
  const float variance = moments.variance * (moments.count / (moments.count - 1));
  const Norm& norm = args.norm;
  const float old_mean = read(norm.running_mean, channel), old_variance = read(norm.running_var, channel);
  write(norm.running_mean, channel, (1 - share) * old_mean + share * moments.mean);
  write(norm.running_var, channel, (1 - share) * old_variance + share * variance);
}

// For one block.
__global__ void track_channels(const __grid_constant__ TrackMomentsArgs args) {
  await_predecessor();
  if (threadIdx.x == 0) count_batch(args.batches_tracked, args.norm.moments[0]);
  __syncthreads();
  for (int channel = threadIdx.x; channel < args.channels; channel += blockDim.x)
    track_statistics(args, Moments::of(args.norm, args.channels, channel), channel);
}

HOST_DEVICE BatchMomentsArgs moments_args(const BatchNormArgs& args) {
  return {args.features, args.dtype, args.rows, args.count, args.channels, args.norm.moments};
}

// Without partials, the norm has its moments already. The passes that follow a reduction run backwards: the
// last rows are still in the cache. A `cooperative` grid works out the partials first.
template <typename S>
__global__ void __launch_bounds__(kMostThreads, 1)
    normalize(const __grid_constant__ BatchNormArgs args, Partials partials, bool cooperative) {
  const S strip(args.channels);
  prefetch(args.norm, strip.assigned_channel());
  await_predecessor();
  if (cooperative) {
    sum_own_rows(strip, moments_args(args), partials, args.batches_tracked);
    sync_grid();
  }
  strip.clear_padding(args.out, args.rows, args.count);
  Moments moments{};
  if (partials) moments = finish_moments(strip, moments_args(args), partials);
  Normalizer assigned{}, of_channel[kStripWidth];
  if (const int channel = strip.assigned_channel(); channel >= 0) {
    if (!partials) moments = Moments::of(args.norm, args.channels, channel);
    assigned = Normalizer::of(args.norm, moments, channel);
    if (partials && args.batches_tracked && blockIdx.y == 0) track_statistics(args, moments, channel);
  }
  strip.broadcast(assigned, of_channel);

  struct Row {
    typename S::Values x, residual;
  };
  const float least = args.relu ? 0.f : -INFINITY;
  strip.template for_each_row<4 / sizeof(typename S::T)>(
      real_rows(args.rows, args.count), true,
      [&](int64_t row) {
        return Row{strip.load(args.features, row),
                   args.residual ? strip.load(args.residual, row) : typename S::Values{}};
      },
      [&](int64_t row, const Row& in) {
        float out[kStripWidth];
        uint32_t passed = 0;
        for (int i = 0; i < kStripWidth; ++i) {
          out[i] = max_or_nan(of_channel[i](in.x[i]) + in.residual[i], least);
          passed |= (out[i] != 0) << i;
        }
        strip.store(args.out, row, out);
        if (args.passed) args.passed[strip.byte_of_bits(row)] = passed;
      });
}

Partials start_sums(const BatchMomentsArgs& args, int64_t* batches_tracked, const Launch& launch) {
  const Grid grid = grid_over(args.rows, args.channels, kMostThreads, launch);
  const Partials partials = Partials::of(grid, launch);
  with_strip(args.dtype, vector_width(args.channels, args.features), [&](auto strip) {
    start(sum_moments<STRIP(strip)>, grid, launch, args, partials, batches_tracked);
  });
  return partials;
}

void start_output(const BatchNormArgs& args, const Partials& partials, const Grid& grid,
                  const Launch& launch) {
  with_strip(args.dtype, vector_width(args.channels, args.features, args.residual), [&](auto strip) {
    start(normalize<STRIP(strip)>, grid, launch, args, partials, grid.cooperative);
  });
}

}  // namespace

void batch_moments(const BatchMomentsArgs& args, const Launch& launch) {
  const Partials partials = start_sums(args, nullptr, launch);
  const Grid grid = grid_over(0, args.channels, kMostThreads, launch);
  with_type(args.dtype, [&](auto value) {
    start(store_moments<Strip<decltype(value), 1>>, grid, launch, args, partials);
  });
}

void track_moments(const TrackMomentsArgs& args, const Launch& launch) {
  start(track_channels, {1, 256, 0, true}, launch, args);
}

void batch_norm(const BatchNormArgs& args, const Launch& launch) {
  if (args.batches_tracked)
    track_moments({args.norm, args.channels, args.batches_tracked, args.momentum}, launch);
  start_output(args, {}, grid_over(args.rows, args.channels, kMostThreads, launch), launch);
}

void whole_batch_norm(const BatchNormArgs& args, const Launch& launch) {
  Grid grid = grid_over(args.rows, args.channels, kMostThreads, launch);
  // On a small matrix a launch takes the host longer than a pass takes the GPU, unless a graph replays it.
  // One launch and two give the same bits.
  grid.cooperative = !args.count && args.rows * args.channels <= kSmallMatrix &&
                     int(grid.blocks.x) <= gpu_of(launch).multiprocessors;
  const Partials partials = grid.cooperative ? Partials::of(grid, launch)
                                             : start_sums(moments_args(args), args.batches_tracked, launch);
  start_output(args, partials, grid, launch);
}

}  // namespace sparsepool
