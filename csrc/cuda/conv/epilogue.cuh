// From a warp's sums to rows of the output.
//
// The tensor cores give a thread two rows, and two neighbouring columns in every eight. The weights are
// assigned to the columns so that these add up to runs of eight channels, which a thread stores in one
// instruction.
#pragma once

#include "cuda/numeric.cuh"
#include "interface/conv.h"

namespace sparsepool {

// Swaps the column's bits 1-2 with its bits 3-4.
__device__ __forceinline__ constexpr int channel_of_column(int column) {
  return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
}

// The bias and the norm of a block's N channels, as one multiplication and one addition.
template <int N>
struct alignas(16) Affine {
  float scale[N], shift[N];

  __device__ static bool needed(const Epilogue& epilogue) {
    return epilogue.bias || epilogue.norm.running_mean;
  }

  __device__ void fill(const ConvArgs& args, int first_channel, int thread, int threads) {
    const Norm& norm = args.epilogue.norm;
    for (int i = thread; i < N && needed(args.epilogue); i += threads) {
      const int channel = min(first_channel + i, args.out_channels - 1);
      float factor = 1, sum = args.epilogue.bias ? read(args.epilogue.bias, channel) : 0;
      if (norm.running_mean) {
        factor = (norm.weight ? read(norm.weight, channel) : 1) *
                 rsqrtf(read(norm.running_var, channel) + norm.eps);
        sum = (sum - read(norm.running_mean, channel)) * factor + (norm.bias ? read(norm.bias, channel) : 0);
      }
      scale[i] = factor, shift[i] = sum;
    }
  }
};

// A thread's share of 16 rows by N columns, in the order of the tensor cores' registers.
template <int N>
struct Sums {
  float values[N / 2];

  // Channel `i` of run `run`, in the thread's upper or lower row.
  __device__ __forceinline__ float& at(int row, int run, int i) {
    return values[run * 16 + i / 2 * 4 + row * 2 + i % 2];
  }

  // Asks the cache for the residual, two steps before `store` needs it. A whole tile later it would be gone.
  template <typename T>
  __device__ static void prefetch_residual(const ConvArgs& args, const int (&rows)[2], int first_channel) {
    const int channel = first_channel + threadIdx.x % 4 * 32;
    const bool exists = channel < min(first_channel + N, args.out_channels);
    for (const int row : rows) {
      const T* from =
          static_cast<const T*>(args.epilogue.residual) + int64_t{row} * args.out_channels + channel;
      // A branch would cost the main loop its uniform registers.
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(from),
                   "r"(int{exists && row >= 0}));
    }
  }

  // A negative row is not stored.
  template <typename T>
  __device__ __forceinline__ void store(const ConvArgs& args, const int (&rows)[2], int first_channel,
                                        const Affine<N>& affine) {
    const int own = threadIdx.x % 4 * 8;
    if (Affine<N>::needed(args.epilogue)) {
#pragma unroll
      for (int run = 0; run < N / 32; ++run) {
        const auto scale = Pack<float, 8>::load(affine.scale + run * 32 + own);
        const auto shift = Pack<float, 8>::load(affine.shift + run * 32 + own);
#pragma unroll
        for (int i = 0; i < 16; ++i)
          at(i / 8, run, i % 8) = at(i / 8, run, i % 8) * scale[i % 8] + shift[i % 8];
      }
    }
    if (args.out_channels % 8 == 0 && aligned_to_16(args.out, args.epilogue.residual)) {
      finish<T, 8>(args, rows, first_channel + own);
    } else if (args.out_channels % 2 == 0 && aligned_to_16(args.out, args.epilogue.residual)) {
      finish<T, 2>(args, rows, first_channel + own);
    } else {
      finish<T, 1>(args, rows, first_channel + own);
    }
  }

 private:
  // Calls visit(exists, element, sum) for each kWidth channels: whether the output has them, where, and their
  // sums.
  template <int kWidth, typename Visit>
  __device__ __forceinline__ void for_each(const ConvArgs& args, const int (&rows)[2], int channel,
                                           Visit visit) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int64_t start = int64_t{rows[row]} * args.out_channels + channel;
      const int room = rows[row] < 0 ? 0 : args.out_channels - channel;
#pragma unroll
      for (int j = 0; j < N / 4; j += kWidth) {
        const int ahead = j / 8 * 32 + j % 8;
        visit(ahead < room, start + ahead, [&](int i) -> float& { return at(row, j / 8, j % 8 + i); });
      }
    }
  }

  template <typename T, int kWidth>
  __device__ __forceinline__ void finish(const ConvArgs& args, const int (&rows)[2], int channel) {
    using Values = Pack<T, kWidth>;
    // All loads come before any store, and none is under a branch, so that they wait together.
    if (const T* residual = static_cast<const T*>(args.epilogue.residual)) {
      for_each<kWidth>(args, rows, channel, [&](bool exists, int64_t element, auto sum) {
        const Values added = Values::load(residual + (exists ? element : 0));
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum(i) += added[i];
      });
    }
    const float least = args.epilogue.relu ? 0.f : -INFINITY;
    for_each<kWidth>(args, rows, channel, [&](bool exists, int64_t element, auto sum) {
      float out[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) out[i] = max_or_nan(sum(i), least);
      if (exists) Values::of(out).store(static_cast<T*>(args.out) + element);
    });
  }
};

}  // namespace sparsepool
