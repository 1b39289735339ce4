// Multiplies the shares of a weight gradient, and adds them in a fixed order.
#include "cuda/conv/shares.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {
namespace {

constexpr int kAdders = 256;

// A thread adds four values of one offset's matrix. If the shares are many, several threads take turns.
__global__ void add_shares(const __grid_constant__ ConvWeightGradArgs args, Products products) {
  __shared__ Pack<float, 4> partials[kAdders];
  const int offset = blockIdx.y;
  const int64_t element = 4 * thread_index(), size = int64_t{args.out_channels} * args.pitch;
  await_predecessor();
  const int2 dealt = products.dealt[offset];
  const int end = element < size ? dealt.x + dealt.y : 0;
  float sums[4] = {};
#pragma unroll 4
  for (int share = dealt.x + threadIdx.y; share < end; share += blockDim.y) {
    const auto part = Pack<float, 4>::load(products.sums + share * size + element);
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
  partials[threadIdx.y * blockDim.x + threadIdx.x] = Pack<float, 4>::of(sums);
  __syncthreads();
  if (threadIdx.y > 0 || element >= size) return;
  for (int turn = 1; turn < blockDim.y; ++turn) {
    for (int i = 0; i < 4; ++i) sums[i] += partials[turn * blockDim.x + threadIdx.x][i];
  }
  const int64_t out = element / args.pitch, in = element % args.pitch;
  for (int i = 0; i < 4 && in + i < args.in_channels; ++i) {
    write(args.weight_grad, (out * args.pairs.offsets + offset) * args.in_channels + in + i, sums[i]);
  }
}

Products multiply(const ConvWeightGradArgs& args, const Launch& launch) {
#if SPARSEPOOL_WGMMA
  const bool is_wide = std::max(args.out_channels, args.pitch) > 64 && args.dtype != DType::float32;
  if (is_wide && args.instructions.wgmma && on_hopper(launch)) return multiply_with_wgmma(args, launch);
#endif
  return multiply_with_mma(args, launch);
}

}  // namespace

void conv_weight_grad(const ConvWeightGradArgs& args, const Launch& launch) {
  const Products products = multiply(args, launch);
  const int turns = products.shares >= 8 * args.pairs.offsets ? 8 : 1, across = kAdders / turns;
  const dim3 blocks(ceil_div(int64_t{args.out_channels} * args.pitch / 4, across), args.pairs.offsets);
  start(add_shares, {blocks, dim3(across, turns), 0, true}, launch, args, products);
}

}  // namespace sparsepool
