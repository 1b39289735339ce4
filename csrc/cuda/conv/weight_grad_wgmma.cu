// The weight gradient's products on Hopper. A block's tile is 128 output channels by up to N input channels.
//
// A producer warpgroup gathers the pairs' rows, and two consumers multiply. The time goes into fetching rows
// from the cache, so tiles are as wide as the registers allow, and a tile that is partly empty costs nothing.
#include "cuda/conv/ring.cuh"
#include "cuda/conv/split_k.cuh"
#include "cuda/conv/wgmma.cuh"

namespace sparsepool {
namespace {

constexpr int kOuts = 128, kPairs = 64, kStepsAhead = 4;
constexpr int kLineBytes = 128, kSlabChannels = 64, kSlabBytes = kPairs * kLineBytes;

// A slab has a row of 64 channels for each pair. A stage is the gradient's slabs, then the features'.
template <int N>
struct Shared {
  static constexpr int kStages = N > 128 ? 4 : 6;

  char stages[kStages][(kOuts + N) / kSlabChannels * kSlabBytes];
  int32_t pairs[kStepsAhead][2][kPairs];  // output rows, then input rows
  Ring::Barriers barriers;
};

// The part of a matrix that a tile needs. Eight lanes copy a cache line at a time, since a request for half
// of one costs almost as much. Channels past the end stay unwritten: they reach only sums that are not
// stored.
class Operand {
 public:
  // The first `skipped` of the tile's `channels` lie in another matrix.
  __device__ Operand(const void* matrix, int pitch, int first_channel, int channels, int skipped = 0)
      : from_(static_cast<const char*>(matrix) + 2 * first_channel),
        pitch_bytes_(2 * pitch),
        bytes_(2 * max(min(channels - skipped, pitch - first_channel), 0)),
        skipped_bytes_(2 * skipped) {
    const uint32_t addresses = reinterpret_cast<uintptr_t>(from_) | pitch_bytes_ | kLineBytes;
    const int most_skew = kLineBytes - (addresses & -addresses);
    lines_ = ceil_div(bytes_ + most_skew, kLineBytes);
  }

  __device__ bool is_empty() const { return bytes_ == 0; }

  // A thread has four rows, 16 apart in the slabs.
  __device__ __forceinline__ void copy(uint32_t slabs, const int4& four) const {
    const int rows[4] = {four.x, four.y, four.z, four.w};
    const char* from[4];
    uint32_t to[4];
    int byte[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* row = row_address(from_, rows[i], pitch_bytes_);
      byte[i] = int(threadIdx.x % 8 * 16) - int(reinterpret_cast<uintptr_t>(row) % kLineBytes);
      from[i] = row + byte[i];
      const int place = skipped_bytes_ + byte[i];
      to[i] = slabs + (place >> 7) * kSlabBytes + 16 * i * kLineBytes +
              swizzled<kLineBytes>(threadIdx.x / 8, place >> 4 & 7);
    }
#pragma unroll
    for (int line = 0; line < kMostLines; ++line) {
      if (line == lines_) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (uint32_t(byte[i] + line * kLineBytes) >= bytes_) continue;
        copy_or_zero(to[i] + line * kSlabBytes, from[i] + line * kLineBytes, rows[i] >= 0);
      }
    }
  }

 private:
  static constexpr int kMostLines = 256 / kSlabChannels + 1;

  const char* from_;
  uint32_t pitch_bytes_, bytes_;
  int skipped_bytes_, lines_;
};

template <int N>
__device__ void produce(const Operand& grad, const Operand& features, const Operand& tail,
                        const Split<kPairs>& split, Ring ring, Shared<N>& shared) {
  // A warp fetches the row numbers of its own 16 pairs.
  const auto look_ahead = [&](uint32_t step) {
    const int side = threadIdx.x % 32 / 16, pair = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    split.fetch(shared.pairs[step % kStepsAhead][side][pair], step, pair, side);
    commit_copies();
  };
  for (int step = 0; step < kStepsAhead; ++step) look_ahead(step);
  for (uint32_t step = 0; step < split.steps; ++step) {
    await_copies<kStepsAhead - 1>();
    __syncwarp();
    const auto& pairs = shared.pairs[step % kStepsAhead];
    const int4 outputs = reinterpret_cast<const int4*>(pairs[0])[threadIdx.x / 8];
    const int4 inputs = reinterpret_cast<const int4*>(pairs[1])[threadIdx.x / 8];
    ring.await_empty();
    grad.copy(ring.stage(), outputs);
    features.copy(ring.stage() + kOuts / kSlabChannels * kSlabBytes, inputs);
    if (!tail.is_empty()) tail.copy(ring.stage() + kOuts / kSlabChannels * kSlabBytes, inputs);
    ring.pass_filled();
    __syncwarp();
    look_ahead(step + kStepsAhead);
  }
  await_copies<0>();
}

template <typename T, int kCount>
__device__ void consume(float (&sums)[kCount], int half_of_outs, uint32_t steps, Ring ring) {
  for (uint32_t step = 0; step < steps; ++step) {
    ring.await_full();
    const uint64_t grad = describe_slab<kLineBytes, kSlabBytes>(ring.stage() + half_of_outs * kSlabBytes);
    const uint64_t features =
        describe_slab<kLineBytes, kSlabBytes>(ring.stage() + kOuts / kSlabChannels * kSlabBytes);
    show_copies_to_wgmma();
    begin_products();
#pragma unroll
    for (int pair = 0; pair < kPairs; pair += 16) {
      wgmma<T, true>(sums, grad + pair * kLineBytes / 16, features + pair * kLineBytes / 16);
    }
    await_products(sums);
    ring.pass_emptied();
  }
}

// `width` input channels fall to each tile.
template <typename T, int N>
__global__ void __launch_bounds__(3 * kWarpgroup, 1)
    multiply_splits(const __grid_constant__ ConvWeightGradArgs args, SplitK split_k, int width) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<N>*>(memory);
  const Ring ring(memory, shared.kStages, sizeof shared.stages[0], shared.barriers);
  await_predecessor();
  const Split<kPairs> split(args.pairs, split_k);
  if (!split.exists) return;
  const int columns = ceil_div(args.pitch, width), warpgroup = warpgroup_index();
  const int first_out = blockIdx.x / columns * kOuts, first_in = blockIdx.x % columns * width;
  if (warpgroup == 0) {
    const int head_pitch = args.pitch - args.tail.pitch, in_head = head_pitch - first_in;
    const Operand grad(args.grad, args.grad_pitch, first_out, kOuts),
        features(args.features, head_pitch, first_in, width),
        tail(args.tail.features, args.tail.pitch, max(-in_head, 0), width, max(in_head, 0));
    return produce(grad, features, tail, split, ring, shared);
  }

  float sums[N / 2] = {};
  consume<T>(sums, warpgroup - 1, __shfl_sync(kAllLanes, split.steps, 0), ring);
  float* tile = split_k.of_block(args, first_out, first_in);
  const int outs = args.out_channels - first_out, ins = min(width, args.pitch - first_in);
#pragma unroll
  for (int i = 0; i < N / 2; i += 2) {
    const int out = (threadIdx.x - kWarpgroup) / 32 * 16 + threadIdx.x % 32 / 4 + i % 4 * 4;
    const int in = i / 4 * 8 + threadIdx.x % 4 * 2;
    if (out < outs && in < ins)
      *reinterpret_cast<float2*>(tile + int64_t{out} * args.pitch + in) = {sums[i], sums[i + 1]};
  }
}

template <int N>
void run(const ConvWeightGradArgs& args, int tiles, SplitK split_k, int width, const Launch& launch) {
  const Grid grid{dim3(tiles, split_k.splits), 3 * kWarpgroup, sizeof(Shared<N>), true};
  start(args.dtype == DType::float16 ? multiply_splits<half, N> : multiply_splits<bfloat16, N>, grid, launch,
        args, split_k, width);
}

}  // namespace

SplitK multiply_with_wgmma(const ConvWeightGradArgs& args, const Target& target, const Launch& launch) {
  const int width = weight_grad_wgmma_width(args.pitch);
  const int tiles = ceil_div(args.out_channels, kOuts) * ceil_div(args.pitch, width);
  const SplitK split_k = SplitK::of(args, count_splits(args.pairs, tiles, target.multiprocessors), launch);
  width > 128 ? run<256>(args, tiles, split_k, width, launch) : run<128>(args, tiles, split_k, width, launch);
  return split_k;
}

}  // namespace sparsepool
