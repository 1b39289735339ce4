// Depthwise convolution, and its weight gradient.
#include "common/depthwise.h"
#include "cuda/neighbors.cuh"

namespace sparsepool {
namespace {

struct Packed : DepthwiseArgs {
  float* float_bias;  // [channels]
  void* by_offset;    // [offsets, channels] of `dtype`
};

__global__ void pack_parameters(const Packed args) {
  const int64_t i = thread_index();
  if (i >= int64_t{args.table.offsets} * args.channels) return;
  write({args.by_offset, args.dtype}, i, read(args.weight, weight_index(args, i, args.flip)));
  if (args.bias && i < args.channels) args.float_bias[i] = read(args.bias, i);
}

template <typename T, int N>
struct WeightedSum : ChannelPack<T, N, Packed> {
  using ChannelPack<T, N, Packed>::ChannelPack;
  using Loaded = Bits<T, N>;

  __device__ Loaded load(int row) const { return this->features(row); }

  __device__ void add(const Loaded& pack, int offset) {
    const Bits<T, N> weight = this->column(this->args.by_offset)[offset];
    for (int i = 0; i < N; ++i) this->values[i] += weight[i] * pack[i];
  }

  __device__ void finish(int row) {
    if (this->args.bias) {
      const auto pack = Pack<float, N>::load(this->args.float_bias + this->channel);
      for (int i = 0; i < N; ++i) this->values[i] += pack[i];
    }
    this->store(row);
  }
};

constexpr int kThreads = 256, kWarps = kThreads / 32;

// Lists a piece's (input row, output row) pairs under one offset, in order, and returns their number.
__device__ int list_piece(const Table& table, int offset, int64_t first, int2* pairs) {
  constexpr int kRounds = kDepthwisePiece / kThreads;
  __shared__ int counts[kWarps];
  const int warp = warp_index(), lane = lane_index();
  int2 mine[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int64_t slot = first + (warp * kRounds + i) * 32 + lane;
    const int64_t existing = min(slot, table.slots - 1);
    const int input = neighbor_of(table, offset, existing);
    mine[i] = {slot == existing ? input : -1, row_of(table, existing)};
  }
  int count = 0;
  for (int i = 0; i < kRounds; ++i) count += mine[i].x >= 0;
  count = sum_over_warp(count);
  if (lane == 0) counts[warp] = count;
  __syncthreads();  // Also, the last piece's pairs have now been read.

  int next = 0, total = 0;
  for (int other = 0; other < kWarps; ++other) {
    if (other == warp) next = total;
    total += counts[other];
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const uint32_t present = __ballot_sync(kAllLanes, mine[i].x >= 0);
    if (mine[i].x >= 0) pairs[next + count_before_lane(present)] = mine[i];
    next += __popc(present);
  }
  __syncthreads();
  return total;
}

// A block sums one part under one offset, for `packs` packs of channels. Its threads form groups of `packs`,
// which take turns at the pairs. A part's offsets run side by side, so its rows leave memory only once.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads, 4) sum_part(const PartialSums args, int packs) {
  constexpr int kInFlight = 4;
  __shared__ int2 pairs[kDepthwisePiece];
  __shared__ Pack<float, N> group_sums[kThreads];
  const Table& table = args.table;
  const int spans = ceil_div(args.channels / N, packs);
  const int result = blockIdx.x / spans;  // the row of `partials`
  const int offset = result % table.offsets, first_channel = blockIdx.x % spans * packs * N;
  const int groups = kThreads / packs, group = threadIdx.x / packs;
  const int channel = first_channel + threadIdx.x % packs * N;
  const bool works = group < groups && channel < args.channels;
  const Column<T, N> features(args.features, args.channels, channel), grad(args.grad, args.channels, channel);

  float sums[N] = {};
  const int64_t step = int64_t{args.parts} * kDepthwisePiece;
  for (int64_t first = int64_t{result / table.offsets} * kDepthwisePiece; first < table.slots;
       first += step) {
    const int count = list_piece(table, offset, first, pairs);
    for (int next = group; works && next < count; next += kInFlight * groups) {
      Bits<T, N> inputs[kInFlight], grads[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int2 pair = pairs[min(next + i * groups, count - 1)];
        inputs[i] = features[pair.x];
        grads[i] = grad[pair.y];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        for (int c = 0; c < N; ++c) {
          sums[c] = next + i * groups < count ? fmaf(inputs[i][c], grads[i][c], sums[c]) : sums[c];
        }
      }
    }
  }

  group_sums[threadIdx.x] = Pack<float, N>::of(sums);
  __syncthreads();
  if (threadIdx.x >= packs * N || first_channel + threadIdx.x >= args.channels) return;
  float total = 0;
  for (int other = 0; other < groups; ++other)
    total += group_sums[other * packs + threadIdx.x / N][threadIdx.x % N];
  args.partials[int64_t{result} * args.channels + first_channel + threadIdx.x] = total;
}

// A block for every 32 weights. Its warps take turns at the parts.
__global__ void __launch_bounds__(kThreads) add_parts(const PartialSums args) {
  __shared__ float warp_sums[kWarps][32];
  const int warp = warp_index(), lane = lane_index();
  const int64_t i = int64_t{blockIdx.x} * 32 + lane;
  float sum = 0;
  if (i < args.weights) {
#pragma unroll 8
    for (int part = warp; part < args.parts; part += kWarps) sum += args.partials[part * args.weights + i];
  }
  warp_sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || i >= args.weights) return;
  for (int other = 1; other < kWarps; ++other) sum += warp_sums[other][lane];
  write(args.out, weight_index(args, i), sum);
}

}  // namespace

void depthwise(const DepthwiseArgs& args, const Launch& launch) {
  const int64_t biases = round_up(args.channels, 4), weights = int64_t{args.table.offsets} * args.channels;
  float* room = launch.scratch<float>(biases + weights);
  const Packed packed{args, room, room + biases};
  start(pack_parameters, grid_for(weights), launch, packed);
  reduce_neighbors<WeightedSum>(packed, launch);
}

void depthwise_weight_grad(const DepthwiseWeightGradArgs& args, const Launch& launch) {
  const PartialSums sums(args, launch);
  with_packs(args.dtype, args.channels, aligned_to_16(args.features, args.grad), [&](auto zero, auto width) {
    constexpr int N = decltype(width)::value;
    // At most 32 packs a block, so that the last sum has a thread for each channel.
    const int spans = ceil_div(args.channels / N, 32), packs = ceil_div(args.channels / N, spans);
    const int64_t blocks = int64_t{sums.parts} * args.table.offsets * ceil_div(args.channels / N, packs);
    start(sum_part<decltype(zero), N>, {dim3(blocks), kThreads}, launch, sums, packs);
  });
  start(add_parts, {dim3(ceil_div(sums.weights, 32)), kThreads}, launch, sums);
}

}  // namespace sparsepool
