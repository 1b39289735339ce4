// The weight gradient's products on every card but Hopper, and there of narrow layers and in float32. A
// block's tile is a square of kSide by kSide channels.
#include "cuda/conv/mma.cuh"
#include "cuda/conv/split_k.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 128;

// The padding spreads the rows over the banks.
template <typename T, int kSide>
struct Stage {
  static constexpr int kPairs = pairs_in_stage(kSide, sizeof(T));
  T grad[kPairs][kSide + 8], features[kPairs][kSide + 8];
};

// The stages follow it. A stage's pairs arrive with the rows of an earlier one, so that no copy waits for a
// load.
template <int kPairs>
struct PairRing {
  static constexpr int kPlaces = 2 * kMaxWeightGradStages;
  int32_t rows[kPlaces][2][kPairs];  // output rows, then input rows
};

// A warp's quarter of a square, in pieces of 16 outputs by 16 inputs.
template <typename M, int kSide>
class Quarter {
  using T = typename M::T;
  using S = Stage<T, kSide>;
  static constexpr int kPieces = kSide / 32;
  // ldmatrix transposes only 16-bit values. Without it, channels 2i and 2i + 1 of a piece take the places of
  // i and i + 8, so that one load fetches both.
  static constexpr bool kInterleaved = sizeof(T) == 4 || M::kUnit == Unit::fma;

 public:
  int first_out = warp_index() % 2 * (kSide / 2), first_in = warp_index() / 2 * (kSide / 2);

  __device__ __forceinline__ void add(const S& stage) {
    if constexpr (M::kUnit == Unit::fma) {
      add_with_fma(stage);
    } else {
      add_on_tensor_cores(stage);
    }
  }

  // Into a matrix of which `outs` by `ins` lie within the tile.
  __device__ __forceinline__ void store(float* tile, int pitch, int outs, int ins) const {
    const int row = lane_index() / 4, column = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int out = first_out + i / 2 * 16 + (kInterleaved ? 2 * row + i % 2 : row + i % 2 * 8);
      if (out >= outs) continue;
      float* to = tile + int64_t{out} * pitch;
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        const float* sums = sums_[i / 2][j] + i % 2 * 2;
        const int in = first_in + 16 * j + column * (kInterleaved ? 4 : 2);
        if constexpr (kInterleaved) {
          if (in < ins) *reinterpret_cast<float4*>(to + in) = {sums[0], sums[4], sums[1], sums[5]};
        } else {
          if (in < ins) *reinterpret_cast<float2*>(to + in) = {sums[0], sums[1]};
          if (in + 8 < ins) *reinterpret_cast<float2*>(to + in + 8) = {sums[4], sums[5]};
        }
      }
    }
  }

 private:
  // 32 bytes of pairs by 16 channels, transposed. The tensor cores order the registers of `a` by channel
  // first and those of `b` by pair first.
  template <bool kChannelsFirst>
  __device__ __forceinline__ static Fragment load(const T (*rows)[kSide + 8], int channel) {
    const int lane = lane_index();
    Fragment fragment;
    if constexpr (kInterleaved) {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const uint2 two = reinterpret_cast<const uint2&>(rows[4 * k + lane % 4][channel + lane / 4 * 2]);
        fragment.bits[kChannelsFirst ? 2 * k : k] = two.x;
        fragment.bits[kChannelsFirst ? 2 * k + 1 : k + 2] = two.y;
      }
    } else {
      const int first = lane / 8 % 2 * 8, second = lane / 16 * 8;
      load_transposed(fragment.bits, shared_address(&rows[lane % 8 + (kChannelsFirst ? second : first)]
                                                         [channel + (kChannelsFirst ? first : second)]));
    }
    fragment.convert<M>();
    return fragment;
  }

  __device__ __forceinline__ void add_on_tensor_cores(const S& stage) {
#pragma unroll
    for (int pair = 0; pair < S::kPairs; pair += 32 / sizeof(T)) {
      Fragment a[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) a[i] = load<true>(stage.grad + pair, first_out + 16 * i);
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        const Fragment b = load<false>(stage.features + pair, first_in + 16 * j);
#pragma unroll
        for (int i = 0; i < kPieces; ++i) multiply_add<M>(sums_[i][j], a[i], b);
      }
    }
  }

  __device__ __forceinline__ void add_with_fma(const S& stage) {
    const int lane = lane_index();
#pragma unroll 4
    for (int pair = 0; pair < S::kPairs; ++pair) {
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        const auto b = Pack<T, 4>::load(&stage.features[pair][first_in + 16 * j + lane % 4 * 4]);
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          const auto a = Pack<T, 2>::load(&stage.grad[pair][first_out + 16 * i + lane / 4 * 2]);
#pragma unroll
          for (int k = 0; k < 8; ++k) sums_[i][j][k] += a[k / 2 % 2] * b[k % 2 * 2 + k / 4];
        }
      }
    }
  }

  float sums_[kPieces][kPieces][8] = {};
};

// Copies one matrix's rows. Channels outside it stay unwritten: they are another's, or reach only sums that
// are not stored.
template <int kCopies, typename T, int kPairs, int kPadded>
__device__ __forceinline__ void copy_rows(CopyBatch<kCopies>& batch, T (&to)[kPairs][kPadded],
                                          const int32_t* rows, const void* matrix, int pitch,
                                          int first_channel) {
  constexpr int kSide = kPadded - 8, kChunk = 16 / sizeof(T), kLanes = kSide / kChunk % 8 ? 4 : 8;
  const int own = threadIdx.x % kLanes * kChunk;
#pragma unroll
  for (int i = 0; i < kPairs; i += kThreads / kLanes) {
    const int pair = threadIdx.x / kLanes + i, row = rows[pair];
    const char* from =
        row_address(static_cast<const T*>(matrix) + first_channel + own, row, pitch * sizeof(T));
#pragma unroll
    for (int ahead = 0; ahead < kSide; ahead += kLanes * kChunk) {
      const int index = (i * kSide + ahead * (kThreads / kLanes)) / (kChunk * kThreads);
      batch.set(index, shared_address(&to[pair][own + ahead]), from + ahead * sizeof(T), row >= 0,
                uint32_t(first_channel + own + ahead) < uint32_t(pitch));
    }
  }
}

template <typename M, int kSide>
__device__ void multiply_split(const ConvWeightGradArgs& args, const SplitK& split_k, int stage_count) {
  using T = typename M::T;
  using S = Stage<T, kSide>;
  using Ring = PairRing<S::kPairs>;
  static_assert(sizeof(Ring) + sizeof(S) == weight_grad_bytes(kSide, sizeof(T), 1));
  extern __shared__ __align__(128) char memory[];
  Ring& pairs = *reinterpret_cast<Ring*>(memory);
  S* const stages = reinterpret_cast<S*>(&pairs + 1);
  await_predecessor();
  const Split<S::kPairs> split(args.pairs, split_k);
  if (!split.exists) return;
  const int columns = ceil_div(args.pitch, kSide), ahead = stage_count - 1;
  const int first_out = blockIdx.x / columns * kSide, first_in = blockIdx.x % columns * kSide;

  const auto look_ahead = [&](uint32_t step) {
    const int side = threadIdx.x / S::kPairs, pair = threadIdx.x % S::kPairs;
    if (side < 2) split.fetch(pairs.rows[step % Ring::kPlaces][side][pair], step, pair, side);
  };
  // Where copies pass through registers, `meanwhile` covers the wait for them. Steps past the end have rows
  // of -1, and fill a stage with zeros that nothing reads.
  const auto fill = [&](uint32_t step, S& stage, auto meanwhile) {
    CopyBatch<S::kPairs * kSide * sizeof(T) / 16 / kThreads> grad, features, tail;
    const auto& rows = pairs.rows[step % Ring::kPlaces];
    const int head_pitch = args.pitch - args.tail.pitch;
    if (args.tail.pitch) {
      copy_rows(tail, stage.features, rows[1], args.tail.features, args.tail.pitch, first_in - head_pitch);
      tail.finish();
    }
    copy_rows(grad, stage.grad, rows[0], args.grad, args.grad_pitch, first_out);
    copy_rows(features, stage.features, rows[1], args.features, head_pitch, first_in);
    look_ahead(step + ahead);
    commit_copies();
    meanwhile();
    grad.finish(), features.finish();
  };
  for (int step = 0; step < ahead; ++step) look_ahead(step);
  commit_copies();
  await_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < ahead; ++step) fill(step, stages[step], [] {});

  Quarter<M, kSide> quarter;
  const int outs = args.out_channels - first_out, ins = args.pitch - first_in;
  int current = 0, vacant = ahead;
  for (uint32_t step = 0; step < split.steps; ++step) {
    static_assert(kMaxWeightGradStages == 4);
    ahead == 3 ? await_copies<2>() : ahead == 2 ? await_copies<1>() : await_copies<0>();
    __syncthreads();
    fill(step + ahead, stages[vacant], [&] {
      if (quarter.first_out < outs && quarter.first_in < ins) quarter.add(stages[current]);
    });
    vacant = current, current = current == ahead ? 0 : current + 1;
  }
  await_copies<0>();
  quarter.store(split_k.of_block(args, first_out, first_in), args.pitch, outs, ins);
}

template <typename M, int kSide>
__global__ void __launch_bounds__(kThreads, weight_grad_blocks(kSide))
    multiply_splits(const __grid_constant__ ConvWeightGradArgs args, SplitK split_k, int stages) {
  if constexpr (M::kCompiled) multiply_split<M, kSide>(args, split_k, stages);
}

}  // namespace

SplitK multiply_with_mma(const ConvWeightGradArgs& args, const Target& target, const Launch& launch) {
  const SquarePlan plan = plan_square(args, target);
  const int tiles = ceil_div(args.out_channels, plan.side) * ceil_div(args.pitch, plan.side);
  const SplitK split_k =
      SplitK::of(args, count_splits(args.pairs, tiles, plan.blocks * target.multiprocessors), launch);
  with_math(args.dtype, target.unit, [&](auto math) {
    with_constant<32, 64, 96, 128>(plan.side, [&](auto side) {
      using M = decltype(math);
      const int bytes = weight_grad_bytes(plan.side, sizeof(typename M::T), plan.stages);
      start(multiply_splits<M, decltype(side)::value>, {dim3(tiles, split_k.splits), kThreads, bytes, true},
            launch, args, split_k, plan.stages);
    });
  });
  return split_k;
}

}  // namespace sparsepool
