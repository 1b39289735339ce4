// Multiplies the splits of a weight gradient, and adds them in a fixed order.
#include "cuda/conv/padding.cuh"
#include "cuda/conv/split_k.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {
namespace {

constexpr int kAdders = 256;

// A thread adds four values of one offset's matrix. If the splits are many, several threads take turns.
__global__ void add_partials(const __grid_constant__ ConvWeightGradArgs args, SplitK split_k) {
  __shared__ Pack<float, 4> of_threads[kAdders];
  const int offset = blockIdx.y;
  const int64_t element = 4 * thread_index(), size = int64_t{args.out_channels} * args.pitch;
  await_predecessor();
  const int2 range = split_k.ranges[offset];
  const int end = element < size ? range.x + range.y : 0;
  float sums[4] = {};
#pragma unroll 4
  for (int split = range.x + threadIdx.y; split < end; split += blockDim.y) {
    const auto part = Pack<float, 4>::load(split_k.partials + split * size + element);
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
  of_threads[threadIdx.y * blockDim.x + threadIdx.x] = Pack<float, 4>::of(sums);
  __syncthreads();
  if (threadIdx.y > 0 || element >= size) return;
  for (int turn = 1; turn < blockDim.y; ++turn) {
    for (int i = 0; i < 4; ++i) sums[i] += of_threads[turn * blockDim.x + threadIdx.x][i];
  }
  const int64_t out = element / args.pitch, in = element % args.pitch;
  for (int i = 0; i < 4 && in + i < args.in_channels; ++i) {
    write(args.weight_grad, (out * args.pairs.offsets + offset) * args.in_channels + in + i, sums[i]);
  }
}

SplitK multiply(const ConvWeightGradArgs& args, const Launch& launch) {
  const Target target = Target::of(args, launch);
#if SPARSEPOOL_WGMMA
  if (weight_grad_takes_wgmma(args, target)) return multiply_with_wgmma(args, target, launch);
#endif
  return multiply_with_mma(args, target, launch);
}

}  // namespace

void conv_weight_grad(const ConvWeightGradArgs& given, const Launch& launch) {
  ConvWeightGradArgs args = given;
  pad_features(args, launch);
  pad(args.grad, args.grad_pitch, args.grad_rows, args.dtype, launch);
  const SplitK split_k = multiply(args, launch);
  const int turns = split_k.splits >= 8 * args.pairs.offsets ? 8 : 1, across = kAdders / turns;
  const dim3 blocks(ceil_div(int64_t{args.out_channels} * args.pitch / 4, across), args.pairs.offsets);
  start(add_partials, {blocks, dim3(across, turns), 0, true}, launch, args, split_k);
}

}  // namespace sparsepool
