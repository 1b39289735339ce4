// How the norm's kernels go over a matrix. A thread keeps eight channels and walks down the rows, so their
// coefficients stay in registers.
//
// There is one large block for each multiprocessor. A reduction then leaves so few partial sums that every
// block of the next pass can add them itself, in the same order, which spares a launch.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {

constexpr int kEight = 8, kBlockChannels = 16 * kEight, kMostThreads = 1024;

// A block's threads lie along the channels (x) and the rows (y), and so do the blocks. There is always one.
inline Grid grid_over(int64_t rows, int channels, int threads, const Launch& launch) {
  const int strips = ceil_div(int64_t{channels}, kEight), columns = ceil_div(strips, kBlockChannels / kEight);
  const int across = ceil_div(strips, columns), down = threads / across;
  const int most = std::max(gpu_of(launch).multiprocessors / columns, 1);
  return {dim3(columns, std::clamp<int64_t>(ceil_div(rows, 4 * down), 1, most)), dim3(across, down), 0, true};
}

// Two sums for each channel, from each block of a reduction.
struct Partials {
  float* sums = nullptr;  // [columns, parts, 2, a block's channels]
  int parts = 0;

  static Partials of(const Grid& grid, const Launch& launch) {
    return {launch.scratch<float>(int64_t{grid.blocks.x} * grid.blocks.y * 2 * grid.threads.x * kEight),
            int(grid.blocks.y)};
  }

  __device__ explicit operator bool() const { return sums != nullptr; }
  __device__ float* at(int part, int which) const {
    return sums + ((int64_t{blockIdx.x} * parts + part) * 2 + which) * blockDim.x * kEight;
  }
};

// A thread's eight channels. kWhole promises that they all exist, on a multiple of 16 bytes.
template <typename Type, bool kWhole>
class Strip {
 public:
  using T = Type;
  using Values = Pack<T, kEight>;

  __device__ explicit Strip(int channels) : channels_(channels) {}

  __device__ Values load(const void* matrix, int64_t row, int64_t pitch) const {
    return Values::load(static_cast<const T*>(matrix) + row * pitch + first_, kWhole, channels_ - first_);
  }
  __device__ Values load(const void* matrix, int64_t row) const { return load(matrix, row, channels_); }
  __device__ void store(void* matrix, int64_t row, const float (&values)[kEight]) const {
    Values::of(values).store(static_cast<T*>(matrix) + row * channels_ + first_, kWhole, channels_ - first_);
  }
  __device__ int64_t byte_of_bits(int64_t row) const {
    return row * ceil_div(channels_, kEight) + first_ / kEight;
  }

  // use(row, fetch(row)) for the thread's rows, with kBatch fetches under way at a time.
  template <int kBatch, typename Fetch, typename Use>
  __device__ void for_each_row(int64_t rows, bool backwards, Fetch fetch, Use use) const {
    if (first_ >= channels_) return;
    const int64_t stride = int64_t{gridDim.y} * blockDim.y;
    const auto row_at = [&](int64_t place) { return backwards ? rows - 1 - place : place; };
    int64_t place = int64_t{blockIdx.y} * blockDim.y + threadIdx.y;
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

  // A block's first threads each look after one of its channels. For the others this is negative.
  __device__ int tended_channel() const {
    const uint32_t channel = blockIdx.x * width() + thread();
    return thread() < width() && channel < channels_ ? int(channel) : -1;
  }

  // Hands each thread what those who tend its eight channels have worked out.
  template <typename Coefficients>
  __device__ void share(const Coefficients& tended, Coefficients (&own)[kEight]) const {
    __shared__ Coefficients table[kBlockChannels];
    if (thread() < width()) table[thread()] = tended;
    __syncthreads();
    for (int i = 0; i < kEight; ++i) own[i] = table[threadIdx.x * kEight + i];
  }

  __device__ void store_partial(const Partials& partials, const float (&sums)[2][kEight]) const {
    for (int which = 0; which < 2; ++which) {
      const float sum = add_down(sums[which]);
      if (thread() < width()) partials.at(blockIdx.y, which)[thread()] = sum;
    }
  }

  // The tended channel's two sums over all parts.
  __device__ float2 add_partials(const Partials& partials) const {
    float sums[2][kEight] = {};
#pragma unroll 2
    for (int part = threadIdx.y; part < partials.parts; part += blockDim.y) {
      for (int which = 0; which < 2; ++which) {
        const auto values = Pack<float, kEight>::load(partials.at(part, which) + threadIdx.x * kEight);
        for (int i = 0; i < kEight; ++i) sums[which][i] += values[i];
      }
    }
    return {add_down(sums[0]), add_down(sums[1])};
  }

 private:
  __device__ static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ static int width() { return blockDim.x * kEight; }

  // The tended channel's sum over the block's threads. Most of them first add about eight values each.
  __device__ static float add_down(const float (&values)[kEight]) {
    __shared__ __align__(16) float all[kMostThreads * kEight];
    __shared__ float fewer[kMostThreads];
    const auto add = [](const float* from, int count, int stride) {
      float sum = 0;
#pragma unroll 8
      for (int i = thread(); i < count; i += stride) sum += from[i];
      return sum;
    };
    const int adders = blockDim.y / kEight * width();
    Pack<float, kEight>::of(values).store(all + thread() * kEight);
    __syncthreads();
    if (thread() < adders) fewer[thread()] = add(all, blockDim.y * width(), adders);
    __syncthreads();
    return thread() < width() ? add(fewer, adders, width()) : 0;
  }

  uint32_t channels_, first_ = blockIdx.x * width() + threadIdx.x * kEight;
};

// Whether matrices with rows of this pitch can be read as whole strips.
template <typename... Matrices>
bool is_whole(int64_t pitch, const Matrices*... matrices) {
  return pitch % kEight == 0 && aligned_to_16(matrices...);
}

template <typename Body>
void with_strip(DType dtype, bool whole, Body&& body) {
  with_type(dtype, [&](auto value) {
    using T = decltype(value);
    whole ? body(static_cast<Strip<T, true>*>(nullptr)) : body(static_cast<Strip<T, false>*>(nullptr));
  });
}
#define STRIP(pointer) std::remove_pointer_t<decltype(pointer)>

}  // namespace sparsepool
