// The weight gradient: for each offset, one long product over its pairs.
//
// The lists are cut into shares of about equal length. A block multiplies one share for one tile of the
// weight, and a second kernel adds the shares in a fixed order.
#include "cuda/conv/copy.cuh"
#include "cuda/conv/mma.cuh"
#include "cuda/launch.cuh"

namespace sparsepool {
namespace {

// Deals `count` shares to the offsets: one each, and the rest by the lengths of their lists, which the host
// does not know.
class Shares {
 public:
  __device__ Shares(const Pairs& pairs, int count)
      : pairs_(pairs), length_(pairs_before(pairs.offsets) / (count - pairs.offsets + 1) + 1) {}

  __device__ int first_of(int offset) const { return pairs_before(offset) / length_ + offset; }

  // For a whole block. A share that nobody got gives the number of offsets.
  __device__ int offset_of(int share) const {
    int passed = 0;
    for (int first = 1; first <= pairs_.offsets; first += blockDim.x) {
      const int offset = first + threadIdx.x;
      passed += __syncthreads_count(offset <= pairs_.offsets && first_of(offset) <= share);
    }
    return passed;
  }

 private:
  __device__ int64_t pairs_before(int offset) const {
    const int64_t* starts = pairs_.starts;
    const int centre = pairs_.offsets / 2;
    if (!starts) return offset * pairs_.rows;
    if (!pairs_.mirrored || offset <= centre) return starts[offset];
    return starts[centre + 1] + starts[centre] - starts[pairs_.offsets - offset];
  }

  const Pairs& pairs_;
  int64_t length_;
};

// One offset's pairs. Without lists, each row is paired with itself.
struct List {
  const int32_t *outputs, *inputs;
  int64_t begin, end;

  __device__ static List of(const Pairs& pairs, int offset) {
    if (!pairs.starts) return {nullptr, nullptr, 0, pairs.rows};
    const int opposite = pairs.offsets - 1 - offset;
    if (pairs.mirrored && opposite < offset)
      return {pairs.inputs, pairs.outputs, pairs.starts[opposite], pairs.starts[opposite + 1]};
    return {pairs.outputs, pairs.inputs, pairs.starts[offset], pairs.starts[offset + 1]};
  }
};

// A block multiplies kOuts by kIns channels: one square, or two side by side. The time goes into fetching the
// rows, of which the wider tile needs a quarter less.
template <typename T, int kOuts, int kIns>
struct Shared {
  static constexpr int kThreads = 128 * kIns / kOuts, kStages = kIns > 64 ? 3 : 4;
  static constexpr int kPairs = (kOuts > 32 ? 64 : 128) / sizeof(T);

  // The padding spreads the rows over the banks.
  struct Stage {
    static constexpr int kPairs = Shared::kPairs;
    T grad[kPairs][kOuts + 8], features[kPairs][kIns + 8];
  } stages[kStages];
  // A stage's pairs arrive with the rows of the stage kStages - 1 before it, so that no copy waits for a
  // load.
  int32_t pairs[2 * kStages][2][kPairs];  // output rows, then input rows
};
static_assert(sizeof(Shared<half, 128, 256>) <= kSharedOnEveryGpu);

// A warp's quarter of a square, in the order of the tensor cores' registers.
template <int kSide>
struct Quarter {
  static constexpr int kRows = kSide / 32, kColumns = kSide / 16;  // in pieces of 16 outputs by 8 inputs

  float sums[kRows][kColumns][4] = {};
  int first_out = threadIdx.x / 32 % 2 * (kSide / 2), first_in = threadIdx.x / 64 * (kSide / 2);

  template <typename T, typename Stage>
  __device__ __forceinline__ void add(Math<T, true>, const Stage& stage) {
    const int lane = threadIdx.x % 32;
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
    const int lane = threadIdx.x % 32;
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
    const int lane = threadIdx.x % 32;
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
template <int kThreads, typename T, int kPairs, int kPadded>
__device__ __forceinline__ void copy_rows(T (&to)[kPairs][kPadded], const int32_t* rows, const void* matrix,
                                          int pitch, int first_channel) {
  constexpr int kBytes = (kPadded - 8) * sizeof(T);
  const int room = (pitch - first_channel) * sizeof(T);
  // So many lanes copy a stretch of each row. `place` says where in the row it starts.
  const auto copy_stretches = [&](auto lanes, auto place) {
    constexpr int kLanes = decltype(lanes)::value;
#pragma unroll
    for (int i = 0; i < kPairs; i += kThreads / kLanes) {
      const int pair = threadIdx.x / kLanes + i, row = rows[pair];
      const char* from = row_address(static_cast<const T*>(matrix) + first_channel, row, pitch * sizeof(T));
      const int byte = place(reinterpret_cast<uintptr_t>(from) & 64) + threadIdx.x % kLanes * 16;
      if (byte < room) copy_or_zero(shared_address(to[pair]) + byte, from + byte, row >= 0);
    }
  };
  // A request to the cache costs much the same for half a line as for a whole one, so lines are kept
  // together.
#pragma unroll
  for (int line = 0; line < kBytes / 128; ++line) {
    copy_stretches(std::integral_constant<int, 8>{},
                   [&](int skew) { return 128 * line + (kBytes % 128 ? skew : 0); });
  }
  if constexpr (kBytes % 128 != 0) {
    copy_stretches(std::integral_constant<int, 4>{}, [&](int skew) { return skew ? 0 : kBytes - 64; });
  }
}

template <int kPairs>
__device__ __forceinline__ void copy_pairs(int32_t (&to)[2][kPairs], const List& list, int64_t first) {
  if (threadIdx.x >= 2 * kPairs) return;
  const int side = threadIdx.x / kPairs, i = threadIdx.x % kPairs;
  if (list.inputs && first + i < list.end) {
    copy_word(shared_address(&to[side][i]), (side ? list.inputs : list.outputs) + first + i);
  } else {
    to[side][i] = first + i < list.end ? first + i : -1;
  }
}

constexpr int resident_blocks(int ins) { return ins > 128 ? 1 : ins > 96 ? 2 : ins > 64 ? 3 : 4; }

// The grid is tiles by shares. The products are [shares, out_channels, pitch].
template <typename M, int kOuts, int kIns, typename S = Shared<typename M::T, kOuts, kIns>>
__global__ void __launch_bounds__(S::kThreads, resident_blocks(kIns))
    multiply_shares(const __grid_constant__ ConvWeightGradArgs args, float* products) {
  constexpr int kAhead = S::kStages - 1;
  extern __shared__ __align__(128) char memory[];
  S& shared = *reinterpret_cast<S*>(memory);
  await_predecessor();
  const Shares shares(args.pairs, gridDim.y);
  const int offset = shares.offset_of(blockIdx.y);
  if (offset == args.pairs.offsets) return;

  // An offset's shares take turns along its list. All blocks then move through space at one pace, and the
  // rows that one has fetched are still in the cache for the others.
  const List list = List::of(args.pairs, offset);
  const int first_share = shares.first_of(offset);
  const int64_t stride = (shares.first_of(offset + 1) - first_share) * S::kPairs;
  const int64_t first = list.begin + (blockIdx.y - first_share) * S::kPairs;
  const uint32_t steps = first < list.end ? ceil_div(list.end - first, stride) : 0;
  const int columns = ceil_div(args.pitch, kIns);
  const int first_out = blockIdx.x / columns * kOuts, first_in = blockIdx.x % columns * kIns;

  const auto look_ahead = [&](uint32_t step) {
    copy_pairs(shared.pairs[step % (2 * S::kStages)], list, first + step * stride);
  };
  const auto fill = [&](uint32_t step) {
    if (step < steps) {
      auto& stage = shared.stages[step % S::kStages];
      const auto& rows = shared.pairs[step % (2 * S::kStages)];
      copy_rows<S::kThreads>(stage.grad, rows[0], args.grad, args.grad_pitch, first_out);
      copy_rows<S::kThreads>(stage.features, rows[1], args.features, args.pitch, first_in);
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

  Quarter<kOuts> quarter;
  const int outs = args.out_channels - first_out, ins = args.pitch - first_in;
  for (uint32_t step = 0; step < steps; ++step) {
    await_copies<kAhead - 1>();
    __syncthreads();
    fill(step + kAhead);
    if (quarter.first_out < outs && quarter.first_in < ins)
      quarter.add(M{}, shared.stages[step % S::kStages]);
  }
  float* matrix = products + int64_t{blockIdx.y} * args.out_channels * args.pitch;
  quarter.store(matrix + int64_t{first_out} * args.pitch + first_in, args.pitch, outs, ins);
}

constexpr int kAdders = 256;

// A thread adds four values of one offset's matrix. If the shares are many, several threads take turns.
__global__ void add_shares(const __grid_constant__ ConvWeightGradArgs args, const float* products,
                           int count) {
  __shared__ Pack<float, 4> partials[kAdders];
  const int offset = blockIdx.y;
  const int64_t element = 4 * thread_index(), size = int64_t{args.out_channels} * args.pitch;
  await_predecessor();
  const Shares shares(args.pairs, count);
  const int end = element < size ? shares.first_of(offset + 1) : 0;
  float sums[4] = {};
#pragma unroll 4
  for (int share = shares.first_of(offset) + threadIdx.y; share < end; share += blockDim.y) {
    const auto part = Pack<float, 4>::load(products + share * size + element);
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

struct Plan {
  int outs, ins;  // of a tile
  int tiles, shares;
};

Plan make_plan(const ConvWeightGradArgs& args, const Launch& launch) {
  const int offsets = args.pairs.offsets,
            side = std::max(tile_width_for(args.out_channels), tile_width_for(args.pitch));
  const bool wide = side == 128 && args.dtype != DType::float32 && ceil_div(args.pitch, 128) % 2 == 0;
  const int ins = wide ? 256 : side, tiles = ceil_div(args.out_channels, side) * ceil_div(args.pitch, ins);
  // Blocks come in whole waves, with a few shares an offset to even out the lists. But none should have so
  // few pairs that storing its sums takes longer.
  const int wave = resident_blocks(ins) * gpu_of(launch).multiprocessors;
  const int filling = round_up(int64_t{std::min(4 * offsets, offsets + 1024)} * tiles, wave) / tiles;
  return {side, ins, tiles,
          static_cast<int>(std::min<int64_t>(filling, offsets + args.pairs.rows * offsets / 1024))};
}

template <typename M, int kOuts, int kIns>
void multiply(const ConvWeightGradArgs& args, const Plan& plan, float* products, const Launch& launch) {
  using S = Shared<typename M::T, kOuts, kIns>;
  start(multiply_shares<M, kOuts, kIns>, {dim3(plan.tiles, plan.shares), S::kThreads, sizeof(S), true},
        launch, args, products);
}

}  // namespace

void conv_weight_grad(const ConvWeightGradArgs& args, const Launch& launch) {
  const Plan plan = make_plan(args, launch);
  float* products = launch.scratch<float>(int64_t{plan.shares} * args.out_channels * args.pitch);
  with_math(args.dtype, args.instructions, [&](auto math) {
    using M = decltype(math);
    if constexpr (sizeof(typename M::T) == 2) {
      if (plan.ins == 256) return multiply<M, 128, 256>(args, plan, products, launch);
    }
    with_tile_width(plan.outs, [&](auto side) {
      multiply<M, decltype(side)::value, decltype(side)::value>(args, plan, products, launch);
    });
  });
  const int turns = plan.shares >= 8 * args.pairs.offsets ? 8 : 1, across = kAdders / turns;
  const dim3 blocks(ceil_div(int64_t{args.out_channels} * args.pitch / 4, across), args.pairs.offsets);
  start(add_shares, {blocks, dim3(across, turns), 0, true}, launch, args, products, plan.shares);
}

}  // namespace sparsepool
