// The weight gradient's products on sm_80 and later, in float32 everywhere, and of narrow layers on Hopper
// too. A block's tile is a square of kSide by kSide channels.
#include "cuda/conv/mma.cuh"
#include "cuda/conv/shares.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 128, kStages = 4;

template <typename T, int kSide>
struct Shared {
  static constexpr int kPairs = (kSide > 32 ? 64 : 128) / sizeof(T);

  // The padding spreads the rows over the banks.
  struct Stage {
    static constexpr int kPairs = Shared::kPairs;
    T grad[kPairs][kSide + 8], features[kPairs][kSide + 8];
  } stages[kStages];
  // A stage's pairs arrive with the rows of the stage kStages - 1 before it, so that no copy waits for a
  // load.
  int32_t pairs[2 * kStages][2][kPairs];  // output rows, then input rows
};
static_assert(sizeof(Shared<half, 128>) <= kSharedOnEveryGpu);

// A warp's quarter of a square, in the order of the tensor cores' registers.
template <int kSide>
struct Quarter {
  static constexpr int kRows = kSide / 32, kColumns = kSide / 16;  // in pieces of 16 outputs by 8 inputs

  float sums[kRows][kColumns][4] = {};
  int first_out = threadIdx.x / 32 % 2 * (kSide / 2), first_in = threadIdx.x / 64 * (kSide / 2);

  template <typename T, typename Stage>
  __device__ __forceinline__ void add(Math<T, true>, const Stage& stage) {
    const int lane = lane_index();
#pragma unroll
    for (int pair = 0; pair < stage.kPairs; pair += 32 / sizeof(T)) {
      uint32_t a[kRows][4], b[4];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if constexpr (sizeof(T) == 2) {
          load_transposed(
              a[i], shared_address(
                        &stage.grad[pair + lane / 16 * 8 + lane % 8][first_out + 16 * i + lane / 8 % 2 * 8]));
        } else {
          for (int r = 0; r < 4; ++r)
            a[i][r] = __float_as_uint(
                stage.grad[pair + r / 2 * 4 + lane % 4][first_out + 16 * i + r % 2 * 8 + lane / 4]);
        }
        round_operands<T>(a[i]);
      }
#pragma unroll
      for (int j = 0; j < kColumns; j += 2) {
        if constexpr (sizeof(T) == 2) {
          load_transposed(
              b, shared_address(&stage.features[pair + lane % 16][first_in + 8 * j + lane / 16 * 8]));
        } else {
          for (int r = 0; r < 4; ++r)
            b[r] = __float_as_uint(
                stage.features[pair + r % 2 * 4 + lane % 4][first_in + 8 * (j + r / 2) + lane / 4]);
        }
        round_operands<T>(b);
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          mma<T>(sums[i][j], a[i], b[0], b[1]), mma<T>(sums[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }

  template <typename Stage>
  __device__ __forceinline__ void add(Math<float, false>, const Stage& stage) {
    const int lane = lane_index();
#pragma unroll 4
    for (int pair = 0; pair < stage.kPairs; ++pair) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const auto b = Pack<float, 2>::load(&stage.features[pair][first_in + 8 * j + lane % 4 * 2]);
#pragma unroll
        for (int i = 0; i < 2 * kRows; ++i) {
          const float a = stage.grad[pair][first_out + 8 * i + lane / 4];
          for (int k = 0; k < 2; ++k) sums[i / 2][j][i % 2 * 2 + k] += a * b[k];
        }
      }
    }
  }

  // Into a matrix of which `outs` by `ins` lie within the tile.
  __device__ __forceinline__ void store(float* tile, int pitch, int outs, int ins) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int out = first_out + 8 * i + lane / 4, in = first_in + 8 * j + lane % 4 * 2;
        const float* two = sums[i / 2][j] + i % 2 * 2;
        if (out < outs && in < ins)
          *reinterpret_cast<float2*>(tile + int64_t{out} * pitch + in) = {two[0], two[1]};
      }
    }
  }
};

// Copies one operand's rows. Channels past the end stay unwritten: they reach only sums that are not stored.
template <typename T, int kPairs, int kPadded>
__device__ __forceinline__ void copy_rows(T (&to)[kPairs][kPadded], const int32_t* rows, const void* matrix,
                                          int pitch, int first_channel) {
  constexpr int kSide = kPadded - 8, kChunk = 16 / sizeof(T), kLanes = kSide / kChunk % 8 ? 4 : 8;
  const int own = threadIdx.x % kLanes * kChunk;
#pragma unroll
  for (int i = 0; i < kPairs; i += kThreads / kLanes) {
    const int pair = threadIdx.x / kLanes + i, row = rows[pair];
    const char* from =
        row_address(static_cast<const T*>(matrix) + first_channel + own, row, pitch * sizeof(T));
#pragma unroll
    for (int ahead = 0; ahead < kSide; ahead += kLanes * kChunk) {
      if (first_channel + own + ahead >= pitch) continue;
      copy_or_zero(shared_address(&to[pair][own + ahead]), from + ahead * sizeof(T), row >= 0);
    }
  }
}

constexpr int resident_blocks(int side) { return side > 96 ? 2 : side > 64 ? 3 : 4; }

template <typename M, int kSide>
__global__ void __launch_bounds__(kThreads, resident_blocks(kSide))
    multiply_shares(const __grid_constant__ ConvWeightGradArgs args, Products products) {
  using S = Shared<typename M::T, kSide>;
  constexpr int kAhead = kStages - 1;
  extern __shared__ __align__(128) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  await_predecessor();
  const Share<S::kPairs> share(args.pairs, products);
  if (!share.exists) return;
  const int columns = ceil_div(args.pitch, kSide);
  const int first_out = blockIdx.x / columns * kSide, first_in = blockIdx.x % columns * kSide;

  const auto look_ahead = [&](uint32_t step) {
    const int side = threadIdx.x / S::kPairs, pair = threadIdx.x % S::kPairs;
    if (side < 2) share.fetch(shared.pairs[step % (2 * kStages)][side][pair], step, pair, side);
  };
  const auto fill = [&](uint32_t step) {
    if (step < share.steps) {
      auto& stage = shared.stages[step % kStages];
      const auto& rows = shared.pairs[step % (2 * kStages)];
      copy_rows(stage.grad, rows[0], args.grad, args.grad_pitch, first_out);
      copy_rows(stage.features, rows[1], args.features, args.pitch, first_in);
      look_ahead(step + kAhead);
    }
    commit_copies();
  };
  for (int step = 0; step < kAhead; ++step) look_ahead(step);
  commit_copies();
  await_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) fill(step);

  Quarter<kSide> quarter;
  const int outs = args.out_channels - first_out, ins = args.pitch - first_in;
  for (uint32_t step = 0; step < share.steps; ++step) {
    await_copies<kAhead - 1>();
    __syncthreads();
    fill(step + kAhead);
    if (quarter.first_out < outs && quarter.first_in < ins) quarter.add(M{}, shared.stages[step % kStages]);
  }
  quarter.store(products.of_block(args, first_out, first_in), args.pitch, outs, ins);
}

}  // namespace

Products multiply_with_mma(const ConvWeightGradArgs& args, const Launch& launch) {
  const int side = std::max(tile_width_for(args.out_channels), tile_width_for(args.pitch));
  const int tiles = ceil_div(args.out_channels, side) * ceil_div(args.pitch, side);
  const Products products = Products::plan(args, tiles, resident_blocks(side), launch);
  with_math(args.dtype, args.instructions, [&](auto math) {
    with_tile_width(side, [&](auto width) {
      using M = decltype(math);
      constexpr int kSide = decltype(width)::value;
      const Grid grid{dim3(tiles, products.shares), kThreads, sizeof(Shared<typename M::T, kSide>), true};
      start(multiply_shares<M, kSide>, grid, launch, args, products);
    });
  });
  return products;
}

}  // namespace sparsepool
