// Batch norm. A thread keeps eight channels and walks down the rows, so their coefficients stay in registers.
#include "interface/batch_norm.h"

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 256, kEight = 8, kBlockChannels = 32 * kEight;
constexpr int kResident = 4, kResidentSums = 3, kResidentGrad = 2;  // blocks on a multiprocessor

// A block's threads lie along the channels (x) and the rows (y). Wide rows take several blocks (grid y).
Grid grid_over(int64_t rows, int channels, int resident, const Launch& launch) {
  const int most_blocks = std::min(kMaxPartials, resident * gpu_of(launch).multiprocessors);
  const int columns = ceil_div(channels, kBlockChannels),
            across = ceil_div(ceil_div(channels, kEight), columns);
  const int down = kThreads / across;
  const int64_t blocks = std::min<int64_t>(ceil_div(rows, 4 * down), std::max(most_blocks / columns, 1));
  return {dim3(blocks, columns), dim3(across, down), 0, true};
}

__device__ int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }

// A thread's eight channels. kWhole promises that they all exist, on a multiple of 16 bytes.
template <typename Type, bool kWhole>
struct Strip {
  using T = Type;
  using Values = Pack<T, kEight>;

  __device__ explicit Strip(int channels) : channels(channels) {}

  int channels;
  int first_in_block = blockIdx.y * blockDim.x * kEight, first = first_in_block + threadIdx.x * kEight;

  __device__ Values load(const void* matrix, int64_t row, int64_t pitch) const {
    return Values::load(static_cast<const T*>(matrix) + row * pitch + first, kWhole, channels - first);
  }
  __device__ Values load(const void* matrix, int64_t row) const { return load(matrix, row, channels); }
  __device__ void store(void* matrix, int64_t row, const float (&values)[kEight]) const {
    Values::of(values).store(static_cast<T*>(matrix) + row * channels + first, kWhole, channels - first);
  }
  __device__ int64_t byte_of_bits(int64_t row) const {
    return row * ceil_div(channels, kEight) + first / kEight;
  }

  // compute(channel) for each of the eight. A block works each channel out once, and shares it.
  template <typename Compute>
  __device__ auto coefficients(Compute compute) const {
    using Result = decltype(compute(0));
    __shared__ Result table[kBlockChannels];
    for (int i = thread_in_block(); i < blockDim.x * kEight; i += blockDim.x * blockDim.y) {
      table[i] = compute(min(first_in_block + i, channels - 1));
    }
    __syncthreads();
    struct {
      Result of[kEight];
    } own;
    for (int i = 0; i < kEight; ++i) own.of[i] = table[threadIdx.x * kEight + i];
    return own;
  }

  // use(row, fetch(row)) for the thread's rows, with kBatch fetches under way at a time.
  template <int kBatch, typename Fetch, typename Use>
  __device__ void for_each_row(int64_t rows, bool backwards, Fetch fetch, Use use) const {
    if (first >= channels) return;
    const int64_t stride = int64_t{gridDim.x} * blockDim.y;
    const auto row_at = [&](int64_t place) { return backwards ? rows - 1 - place : place; };
    int64_t place = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    for (; place + (kBatch - 1) * stride < rows; place += kBatch * stride) {
      decltype(fetch(0)) fetched[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) fetched[i] = fetch(row_at(place + i * stride));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) use(row_at(place + i * stride), fetched[i]);
    }
#pragma unroll 1
    for (; place < rows; place += stride) use(row_at(place), fetch(row_at(place)));
  }

  // Adds the block's sums, and writes them as its partial.
  __device__ void store_partial(float* partials, const float (&sums)[2][kEight]) const {
    __shared__ Pack<float, kEight> all[2][kThreads];
    for (int which = 0; which < 2; ++which)
      all[which][thread_in_block()] = Pack<float, kEight>::of(sums[which]);
    __syncthreads();
    const int width = blockDim.x * kEight;
    for (int i = thread_in_block(); i < 2 * width; i += blockDim.x * blockDim.y) {
      const int which = i / width, channel = i % width;
      float sum = 0;
#pragma unroll 8
      for (int y = 0; y < blockDim.y; ++y)
        sum += all[which][y * blockDim.x + channel / kEight][channel % kEight];
      if (first_in_block + channel < channels)
        partials[(int64_t{blockIdx.x} * 2 + which) * channels + first_in_block + channel] = sum;
    }
  }
};

template <typename Body>
void with_strip(DType dtype, bool whole, Body&& body) {
  with_type(dtype, [&](auto value) {
    using T = decltype(value);
    whole ? body(static_cast<Strip<T, true>*>(nullptr)) : body(static_cast<Strip<T, false>*>(nullptr));
  });
}
#define STRIP(pointer) std::remove_pointer_t<decltype(pointer)>

// A warp adds one channel's partials. Every lane gets the two sums.
constexpr int kChannelsPerAdder = 4;
Grid grid_of_adders(int channels) {
  return {dim3(ceil_div(channels, kChannelsPerAdder)), dim3(32, kChannelsPerAdder), 0, true};
}
__device__ int adder_channel() { return blockIdx.x * kChannelsPerAdder + threadIdx.y; }

__device__ float2 add_partials(const float* partials, int count, int channels) {
  float2 sums{};
#pragma unroll
  for (int i = 0; i < kMaxPartials; i += 32) {
    const float* partial = partials + int64_t{2} * (i + threadIdx.x) * channels + adder_channel();
    const bool exists = i + threadIdx.x < count;
    sums.x += exists ? partial[0] : 0, sums.y += exists ? partial[channels] : 0;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    sums.x += __shfl_xor_sync(kAllLanes, sums.x, lanes), sums.y += __shfl_xor_sync(kAllLanes, sums.y, lanes);
  }
  return sums;
}

// Sums are taken around a typical value, so that squares of the mean never arise. The median of three rows
// is typical even if one of them is not.
__device__ float typical_value(const BatchMomentsArgs& args, int channel) {
  const auto at = [&](int64_t row) {
    return read({const_cast<void*>(args.features), args.dtype}, row * args.channels + channel);
  };
  const float a = at(0), b = at(args.rows / 2), c = at(args.rows - 1);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

template <typename S>
__global__ void __launch_bounds__(kThreads, kResident)
    sum_moments(const __grid_constant__ BatchMomentsArgs args, float* partials) {
  await_predecessor();
  const S strip(args.channels);
  const auto typical = strip.coefficients([&](int channel) { return typical_value(args, channel); });
  float sums[2][kEight] = {};
  strip.template for_each_row<8 / sizeof(typename S::T)>(
      args.rows, false, [&](int64_t row) { return strip.load(args.features, row); },
      [&](int64_t, const auto& x) {
        for (int i = 0; i < kEight; ++i) {
          const float away = x[i] - typical.of[i];
          sums[0][i] += away, sums[1][i] += away * away;
        }
      });
  strip.store_partial(partials, sums);
}

__global__ void finish_moments(const __grid_constant__ BatchMomentsArgs args, const float* partials,
                               int parts) {
  await_predecessor();
  const int channel = adder_channel();
  if (channel >= args.channels) return;
  const float typical = args.rows ? typical_value(args, channel) : 0, count = args.rows;
  const float2 sums = add_partials(partials, parts, args.channels);
  if (threadIdx.x > 0) return;
  const float away = sums.x / fmaxf(count, 1);
  args.moments[channel] = count;
  args.moments[args.channels + channel] = typical + away;
  args.moments[2 * args.channels + channel] = max_or_nan(sums.y / fmaxf(count, 1) - away * away, 0);
}

__device__ float mean_of(const Norm& norm, int channels, int channel) {
  return norm.moments ? norm.moments[channels + channel] : read(norm.running_mean, channel);
}
__device__ float inverse_deviation(const Norm& norm, int channels, int channel) {
  return 1 / sqrtf((norm.moments ? norm.moments[2 * channels + channel] : read(norm.running_var, channel)) +
                   norm.eps);
}

// What the norm does to one channel. Backward must get the very bits that forward did, to redo the ReLU.
struct Line {
  float mean, scale, bias;

  __device__ static Line of(const Norm& norm, int channels, int channel) {
    const float scale =
        inverse_deviation(norm, channels, channel) * (norm.weight ? read(norm.weight, channel) : 1);
    return {mean_of(norm, channels, channel), scale, norm.bias ? read(norm.bias, channel) : 0};
  }
  __device__ float operator()(float x) const { return fmaf(x - mean, scale, bias); }
};

// For one whole block.
__device__ void track_statistics(const BatchNormArgs& args) {
  const Norm& norm = args.norm;
  const float count = norm.moments[0];
  if (count <= 1) return;
  const int64_t batches = *args.batches_tracked + 1;
  const float share = args.momentum >= 0 ? args.momentum : 1.f / batches;
  for (int channel = thread_in_block(); channel < args.channels; channel += blockDim.x * blockDim.y) {
    const float mean = norm.moments[args.channels + channel];
    const float variance = norm.moments[2 * args.channels + channel] * (count / (count - 1));
    const float old_mean = read(norm.running_mean, channel), old_variance = read(norm.running_var, channel);
    write(norm.running_mean, channel, (1 - share) * old_mean + share * mean);
    write(norm.running_var, channel, (1 - share) * old_variance + share * variance);
  }
  __syncthreads();
  if (thread_in_block() == 0) *args.batches_tracked = batches;
}

// The passes that follow a reduction run backwards: the last rows are still in the cache.
template <typename S>
__global__ void __launch_bounds__(kThreads, kResident) normalize(const __grid_constant__ BatchNormArgs args) {
  await_predecessor();
  if (args.batches_tracked && blockIdx.x == gridDim.x - 1 && blockIdx.y == 0) track_statistics(args);
  const S strip(args.channels);
  const auto line =
      strip.coefficients([&](int channel) { return Line::of(args.norm, args.channels, channel); });
  struct Row {
    typename S::Values x, residual;
  };
  const float least = args.relu ? 0.f : -INFINITY;
  strip.template for_each_row<4 / sizeof(typename S::T)>(
      args.rows, true,
      [&](int64_t row) {
        return Row{strip.load(args.features, row),
                   args.residual ? strip.load(args.residual, row) : typename S::Values{}};
      },
      [&](int64_t row, const Row& in) {
        float out[kEight];
        uint32_t passed = 0;
        for (int i = 0; i < kEight; ++i) {
          out[i] = max_or_nan(line.of[i](in.x[i]) + in.residual[i], least);
          passed |= (out[i] != 0) << i;
        }
        strip.store(args.out, row, out);
        if (args.passed) args.passed[strip.byte_of_bits(row)] = passed;
      });
}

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
          const bool stopped = from.redo_relu ? line.of[i](in.x[i]) <= 0 : !(in.passed >> i & 1);
          grad[i] = stopped ? 0.f : in.grad[i];
        }
        use(row, grad, in.x);
      });
}

template <typename S>
__global__ void __launch_bounds__(kThreads, kResidentSums)
    sum_gradients(const __grid_constant__ BatchNormSumsArgs args, float* partials) {
  await_predecessor();
  const NormBackward& from = args.from;
  const S strip(from.channels);
  const auto line =
      strip.coefficients([&](int channel) { return Line::of(from.norm, from.channels, channel); });
  float sums[2][kEight] = {};
  for_each_gradient<32>(strip, from, line, false, [&](int64_t, const auto& grad, const auto& x) {
    for (int i = 0; i < kEight; ++i) sums[0][i] += grad[i], sums[1][i] += grad[i] * (x[i] - line.of[i].mean);
  });
  strip.store_partial(partials, sums);
}

__global__ void finish_sums(const __grid_constant__ BatchNormSumsArgs args, const float* partials,
                            int parts) {
  await_predecessor();
  const int channel = adder_channel(), channels = args.from.channels;
  if (channel >= channels) return;
  const float factor = parts ? inverse_deviation(args.from.norm, channels, channel) : 0;
  const float2 sums = add_partials(partials, parts, channels);
  if (threadIdx.x > 0) return;
  args.sums[channel] = sums.x, args.sums[channels + channel] = sums.y * factor;
  if (args.bias_grad) write(args.bias_grad, channel, sums.x);
  if (args.weight_grad) write(args.weight_grad, channel, sums.y * factor);
}

template <typename S>
__global__ void __launch_bounds__(kThreads, kResidentGrad)
    differentiate(const __grid_constant__ BatchNormGradArgs args) {
  await_predecessor();
  const NormBackward& from = args.from;
  const Norm& norm = from.norm;
  const int channels = from.channels;
  const S strip(channels);
  struct Slope : Line {
    float mean_grad, slope;  // what the gradient loses through the moments
  };
  const auto line = strip.coefficients([&](int channel) {
    const Line line = Line::of(norm, channels, channel);
    if (!norm.moments) return Slope{line, 0, 0};
    const float count = norm.moments[0], factor = inverse_deviation(norm, channels, channel);
    return Slope{line, args.sums[channel] / count, args.sums[channels + channel] / count * factor};
  });
  for_each_gradient<64>(strip, from, line, true, [&](int64_t row, const auto& grad, const auto& x) {
    float out[kEight];
    for (int i = 0; i < kEight; ++i) {
      const Slope& own = line.of[i];
      out[i] = (grad[i] - own.mean_grad - (x[i] - own.mean) * own.slope) * own.scale;
    }
    strip.store(args.features_grad, row, out);
    if (args.residual_grad) strip.store(args.residual_grad, row, grad);
  });
}

bool is_whole(const NormBackward& from) {
  return from.channels % kEight == 0 && from.grad_pitch % kEight == 0 &&
         aligned_to_16(from.grad, from.features);
}

}  // namespace

void batch_moments(const BatchMomentsArgs& args, const Launch& launch) {
  const Grid grid = grid_over(args.rows, args.channels, kResident, launch);
  float* partials = launch.scratch<float>(int64_t{2} * grid.blocks.x * args.channels);
  with_strip(args.dtype, args.channels % kEight == 0 && aligned_to_16(args.features),
             [&](auto strip) { start(sum_moments<STRIP(strip)>, grid, launch, args, partials); });
  start(finish_moments, grid_of_adders(args.channels), launch, args, partials, int(grid.blocks.x));
}

void batch_norm(const BatchNormArgs& args, const Launch& launch) {
  // A rank without rows still tracks the statistics.
  const Grid grid = grid_over(std::max<int64_t>(args.rows, 1), args.channels, kResident, launch);
  with_strip(args.dtype, args.channels % kEight == 0 && aligned_to_16(args.features, args.residual),
             [&](auto strip) { start(normalize<STRIP(strip)>, grid, launch, args); });
}

void batch_norm_sums(const BatchNormSumsArgs& args, const Launch& launch) {
  const Grid grid = grid_over(args.from.rows, args.from.channels, kResidentSums, launch);
  float* partials = launch.scratch<float>(int64_t{2} * grid.blocks.x * args.from.channels);
  with_strip(args.from.dtype, is_whole(args.from),
             [&](auto strip) { start(sum_gradients<STRIP(strip)>, grid, launch, args, partials); });
  start(finish_sums, grid_of_adders(args.from.channels), launch, args, partials, int(grid.blocks.x));
}

void batch_norm_grad(const BatchNormGradArgs& args, const Launch& launch) {
  const Grid grid = grid_over(args.from.rows, args.from.channels, kResidentGrad, launch);
  with_strip(args.from.dtype, is_whole(args.from),
             [&](auto strip) { start(differentiate<STRIP(strip)>, grid, launch, args); });
}

}  // namespace sparsepool
