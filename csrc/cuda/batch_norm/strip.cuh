// How the norm's kernels go over a matrix. A thread keeps eight channels and walks down the rows, so their
// coefficients stay in registers.
//
// There is one large block for each multiprocessor. A reduction then leaves so few partial sums that every
// block of the next pass can add them itself, in the same order, which spares a launch.
#pragma once

#include <numeric>
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {

constexpr int kStripWidth = 8, kBlockChannels = 16 * kStripWidth, kMostThreads = 1024;

// How many of `most` blocks, with `down` threads along the rows each, the rows are shared among.
HOST_DEVICE int blocks_for(int64_t rows, int down, int most) {
  const int enough = 4 * down * most;  // So the division has 32 bits.
  return rows < 1 ? 1 : ceil_div(rows < enough ? int(rows) : enough, 4 * down);
}

// A block's threads lie along the channels (x) and the rows (y), and so do the blocks. There is always one.
inline Grid grid_over(int64_t rows, int channels, int threads, const Launch& launch) {
  const int strips = ceil_div(int64_t{channels}, kStripWidth),
            columns = ceil_div(strips, kBlockChannels / kStripWidth);
  const int across = ceil_div(strips, columns), down = threads / across;
  const int most = std::max(gpu_of(launch).multiprocessors / columns, 1);
  return {dim3(columns, blocks_for(rows, down, most)), dim3(across, down), 0, true};
}

// Two sums for each channel, from each block of a reduction.
struct Partials {
  float* sums = nullptr;  // [columns, parts, 2, a block's channels]
  int parts = 0;

  static Partials of(const Grid& grid, const Launch& launch) {
    return {launch.scratch<float>(int64_t{grid.blocks.x} * grid.blocks.y * 2 * grid.threads.x * kStripWidth),
            int(grid.blocks.y)};
  }

  __device__ explicit operator bool() const { return sums != nullptr; }
  __device__ float* at(int part, int which) const {
    return sums + ((int64_t{blockIdx.x} * parts + part) * 2 + which) * blockDim.x * kStripWidth;
  }
};

// A thread's eight channels. It moves kVector of them at a time: see `vector_width`.
template <typename Type, int kVector>
class Strip {
 public:
  using T = Type;
  using Values = Pack<T, kStripWidth>;

  __device__ explicit Strip(int channels) : channels_(channels) {}

  __device__ Values load(const void* matrix, int64_t row, int64_t pitch) const {
    const T* from = static_cast<const T*>(matrix) + row * pitch + first_;
    if constexpr (kVector == kStripWidth || kVector == 1) {
      return Values::load(from, kVector == kStripWidth, channels_ - first_);
    } else {
      Word words[kStripWidth / kVector] = {};
#pragma unroll
      for (int i = 0; i < kStripWidth / kVector; ++i) {
        if (i == 0 || first_ + i * kVector < channels_) words[i] = reinterpret_cast<const Word*>(from)[i];
      }
      Values values;
      memcpy(&values, words, sizeof values);
      return values;
    }
  }
  __device__ Values load(const void* matrix, int64_t row) const { return load(matrix, row, channels_); }
  __device__ void store(void* matrix, int64_t row, const float (&values)[kStripWidth]) const {
    T* to = static_cast<T*>(matrix) + row * channels_ + first_;
    const Values rounded = Values::of(values);
    if constexpr (kVector == kStripWidth || kVector == 1) {
      rounded.store(to, kVector == kStripWidth, channels_ - first_);
    } else {
      Word words[kStripWidth / kVector];
      memcpy(words, &rounded, sizeof rounded);
#pragma unroll
      for (int i = 0; i < kStripWidth / kVector; ++i) {
        if (i == 0 || first_ + i * kVector < channels_) reinterpret_cast<Word*>(to)[i] = words[i];
      }
    }
  }
  __device__ int64_t byte_of_bits(int64_t row) const {
    return row * ceil_div(channels_, kStripWidth) + first_ / kStripWidth;
  }

  // use(row, fetch(row)) for the thread's rows, with kBatch fetches under way at a time. A grid that was
  // sized for padding too leaves its spare blocks idle, so the order of a sum follows the real rows alone.
  template <int kBatch, typename Fetch, typename Use>
  __device__ void for_each_row(int64_t rows, bool backwards, Fetch fetch, Use use) const {
    const int blocks = blocks_for(rows, blockDim.y, gridDim.y);
    if (first_ >= channels_ || blockIdx.y >= blocks) return;
    const int64_t stride = blocks * blockDim.y;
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

  // `matrix` may be null.
  __device__ void clear_padding(void* matrix, int64_t rows, const int32_t* count) const {
    if (!matrix || !count || first_ >= channels_) return;
    const float zeros[kStripWidth] = {};
#pragma unroll 1
    for (int64_t row = *count + int64_t{blockIdx.y * blockDim.y + threadIdx.y}; row < rows;
         row += gridDim.y * blockDim.y)
      store(matrix, row, zeros);
  }

  // A block's first threads are each assigned one of its channels. For the others this is negative.
  __device__ int assigned_channel() const {
    const uint32_t channel = blockIdx.x * width() + thread();
    return thread() < width() && channel < channels_ ? int(channel) : -1;
  }

  // Hands each thread what the threads assigned to its eight channels have worked out.
  template <typename Coefficients>
  __device__ void broadcast(const Coefficients& assigned, Coefficients (&own)[kStripWidth]) const {
    __shared__ Coefficients table[kBlockChannels];
    if (thread() < width()) table[thread()] = assigned;
    __syncthreads();
    for (int i = 0; i < kStripWidth; ++i) own[i] = table[threadIdx.x * kStripWidth + i];
  }

  __device__ void store_partial(const Partials& partials, const float (&sums)[2][kStripWidth]) const {
    for (int which = 0; which < 2; ++which) {
      const float sum = add_down(sums[which]);
      if (thread() < width()) partials.at(blockIdx.y, which)[thread()] = sum;
    }
  }

  // The assigned channel's two sums over all parts.
  __device__ float2 add_partials(const Partials& partials) const {
    float sums[2][kStripWidth] = {};
#pragma unroll 2
    for (int part = threadIdx.y; part < partials.parts; part += blockDim.y) {
      for (int which = 0; which < 2; ++which) {
        const auto values =
            Pack<float, kStripWidth>::load(partials.at(part, which) + threadIdx.x * kStripWidth);
        for (int i = 0; i < kStripWidth; ++i) sums[which][i] += values[i];
      }
    }
    return {add_down(sums[0]), add_down(sums[1])};
  }

 private:
  struct alignas(kVector * sizeof(T)) Word {
    uint32_t bits[ceil_div(kVector * sizeof(T), 4)];
  };

  __device__ static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  __device__ static int width() { return blockDim.x * kStripWidth; }

  // The assigned channel's sum over the block's threads. Most of them first add about eight values each.
  __device__ static float add_down(const float (&values)[kStripWidth]) {
    __shared__ __align__(16) float all[kMostThreads * kStripWidth];
    __shared__ float fewer[kMostThreads];
    const auto add = [](const float* from, int count, int stride) {
      float sum = 0;
#pragma unroll 8
      for (int i = thread(); i < count; i += stride) sum += from[i];
      return sum;
    };
    const int adders = blockDim.y / kStripWidth * width();
    Pack<float, kStripWidth>::of(values).store(all + thread() * kStripWidth);
    __syncthreads();
    if (thread() < adders) fewer[thread()] = add(all, blockDim.y * width(), adders);
    __syncthreads();
    return thread() < width() ? add(fewer, adders, width()) : 0;
  }

  uint32_t channels_, first_ = blockIdx.x * width() + threadIdx.x * kStripWidth;
};

// How many values can move at a time, in matrices with rows of this pitch: 8, 4, 2 or 1.
template <typename... Matrices>
int vector_width(int64_t pitch, const Matrices*... matrices) {
  return aligned_to_16(matrices...) ? std::gcd(pitch, kStripWidth) : 1;
}

template <typename Body>
void with_strip(DType dtype, int vector, Body&& body) {
  with_type(dtype, [&](auto value) {
    with_constant<8, 4, 2, 1>(vector, [&](auto width) {
      body(static_cast<Strip<decltype(value), decltype(width)::value>*>(nullptr));
    });
  });
}
#define STRIP(pointer) std::remove_pointer_t<decltype(pointer)>

}  // namespace sparsepool
