// Convolution on sm_80 and later, and in float32 everywhere. A block computes one tile of 128 slots.
//
// Each warp gathers its own 32 slots, and skips the offsets that they do not use. All share the weights.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/forward.cuh"
#include "cuda/conv/mma.cuh"
#include "cuda/conv/schedule.cuh"
#include "cuda/copy.cuh"

namespace sparsepool {
namespace {

constexpr int kThreads = 128, kSlots = 128, kStages = 4, kRowBytes = 64;

// A stage is 64 bytes of input channels: a row of them for each of N output channels, then for each slot.
template <int N>
struct Shared {
  char stages[kStages][(N + kSlots) * kRowBytes];
  Affine<N> affine;
};
static_assert(sizeof(Shared<128>) <= kSharedOnEveryGpu);

template <typename T, int N>
__device__ __forceinline__ void multiply(Math<T, true>, const char* weights, const char* features,
                                         Sums<N> (&sums)[2]) {
  const int lane = lane_index();
#pragma unroll
  for (int chunk = 0; chunk < kRowBytes / 16; chunk += 2) {
    uint32_t a[2][4], b[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      load_matrices(a[i], shared_address(features) + 16 * i * kRowBytes +
                              swizzled<kRowBytes>(lane % 16, chunk + lane / 16));
      round_operands<T>(a[i]);
    }
#pragma unroll
    for (int column = 0; column < N; column += 16) {
      load_matrices(b, shared_address(weights) + column * kRowBytes +
                           swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      round_operands<T>(b);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma<T>(sums[i].values + column / 2, a[i], b[0], b[1]);
        mma<T>(sums[i].values + column / 2 + 4, a[i], b[2], b[3]);
      }
    }
  }
}

// The same sums without the tensor cores. Neighbouring lanes share a column here, not a row: the weights are
// most of the loads, and shared memory serves a load faster if neighbours ask for the same address.
template <int N>
__device__ __forceinline__ void multiply(Math<float, false>, const char* weights, const char* features,
                                         Sums<N> (&sums)[2]) {
  const int lane = lane_index();
#pragma unroll 1
  for (int chunk = 0; chunk < kRowBytes / 16; ++chunk) {
    float4 a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = *reinterpret_cast<const float4*>(features + 8 * i * kRowBytes +
                                              swizzled<kRowBytes>(lane % 8, chunk));
    }
#pragma unroll
    for (int j = 0; j < N / 4; ++j) {
      const char* row = weights + (j / 2 * 8 + j % 2) * kRowBytes;
      const float4 b = *reinterpret_cast<const float4*>(row + swizzled<kRowBytes>(lane / 8 * 2, chunk));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[i / 2].values[j / 2 * 4 + i % 2 * 2 + j % 2];
        sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
      }
    }
  }
}

// Fills the stages one after another, reading each step's neighbours during the step before.
template <typename T, int N>
class Gatherer {
 public:
  __device__ Gatherer(const ConvArgs& args, const Tiling& tiling)
      : args_(args), tiling_(tiling), schedule_(args.table, tiling), done_(args.pitch * sizeof(T)) {
    look_ahead();
  }

  int filled = 0;       // stages so far
  uint32_t wanted = 0;  // a bit for each stage in which this warp has any neighbour

  __device__ void fill_next(Shared<N>& shared) {
    const int pitch_bytes = args_.pitch * sizeof(T);
    if (done_ >= pitch_bytes && next_.tile >= 0) {
      offset_ = next_.offset, done_ = 0;
      memcpy(rows_, next_rows_, sizeof rows_);
      any_ = __any_sync(kAllLanes, (rows_[0] & rows_[1] & rows_[2] & rows_[3]) >= 0);
      look_ahead();
    }
    if (done_ < pitch_bytes) {
      const int stage = filled++ % kStages, row = threadIdx.x / 4, chunk = threadIdx.x % 4;
      const int byte = done_ + 16 * chunk;
      const bool inside = byte < pitch_bytes;
      const uint32_t to = shared_address(shared.stages[stage]);
      wanted = (wanted & ~(1 << stage)) | any_ << stage;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const char* from = static_cast<const char*>(args_.features) + byte + int64_t{rows_[i]} * pitch_bytes;
        if (any_)
          copy_or_zero(to + (N + 8 * i) * kRowBytes + swizzled<kRowBytes>(own_slot(), chunk), from,
                       inside && rows_[i] >= 0);
      }
#pragma unroll
      for (int column = 0; column < N; column += 32) {
        const int64_t channel = tiling_.column() * N + column + channel_of_column(row);
        const char* from = static_cast<const char*>(args_.weight.data) +
                           (channel * args_.table.offsets + offset_) * pitch_bytes + byte;
        copy_or_zero(to + column * kRowBytes + swizzled<kRowBytes>(row, chunk), from,
                     inside && channel < args_.out_channels);
      }
      done_ += kRowBytes;
    }
    commit_copies();
  }

  // The first of a thread's four slots, which lie 8 apart.
  __device__ static int own_slot() { return threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4; }

 private:
  __device__ void look_ahead() {
    next_ = schedule_.next();
    const Table& table = args_.table;
    const bool used = next_.groups >> threadIdx.x / kTileSlots & 1;
    const uint32_t slot = tiling_.first_slot(next_.tile) + own_slot();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      next_rows_[i] = load_or(used && table.neighbors, neighbors_at(table, next_.offset, slot) + 8 * i,
                              used ? own_row(table, slot + 8 * i) : -1);
    }
  }

  const ConvArgs& args_;
  const Tiling& tiling_;
  Schedule schedule_;
  Step next_;
  int done_, offset_ = 0, rows_[4] = {}, next_rows_[4];
  bool any_ = false;
};

template <typename M, int N>
__global__ void __launch_bounds__(kThreads, N > 96 ? 2 : 3)
    convolve(const __grid_constant__ ConvArgs args, const __grid_constant__ Tiling tiling) {
  using T = typename M::T;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<N>*>(memory);
  await_predecessor();
  Gatherer<T, N> gatherer(args, tiling);
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) gatherer.fill_next(shared);
  shared.affine.fill(args, tiling.column() * N, threadIdx.x, kThreads);

  Sums<N> sums[2] = {};
  for (int i = 0; i < gatherer.filled; ++i) {
    await_copies<kStages - 2>();
    __syncthreads();
    gatherer.fill_next(shared);
    const char* stage = shared.stages[i % kStages];
    if (gatherer.wanted >> i % kStages & 1)
      multiply(M{}, stage, stage + (N + threadIdx.x / 32 * 32) * kRowBytes, sums);
  }
  __syncthreads();

  const uint32_t slot = tiling.first_slot(tiling.first_tile()) + gatherer.own_slot();
  int rows[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i / 2][i % 2] = output_row(args.table, slot + 8 * i);
  // Not unrolled, which halves the code: the second sums move into the place of the first.
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    if constexpr (!M::kTensorCores) {
#pragma unroll
      for (float& sum : sums[0].values)
        sum = __shfl_sync(kAllLanes, sum, threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4);
    }
    sums[0].template store<T>(args, rows[0], tiling.column() * N, shared.affine);
    sums[0] = sums[1], rows[0][0] = rows[1][0], rows[0][1] = rows[1][1];
  }
}

// As wide as the output, unless that would leave multiprocessors without a block.
int choose_width(const ConvArgs& args, const Gpu& gpu) {
  int width = tile_width_for(args.out_channels);
  const int64_t tiles = ceil_div(args.table.slots, kSlots);
  while (width > 32 && tiles * ceil_div(args.out_channels, width) < gpu.multiprocessors)
    width = width / 64 * 32;
  return width;
}

}  // namespace

void conv_with_mma(const ConvArgs& args, const Launch& launch) {
  with_math(args.dtype, args.instructions, [&](auto math) {
    with_tile_width(choose_width(args, gpu_of(launch)), [&](auto width) {
      constexpr int N = decltype(width)::value;
      const Tiling tiling = Tiling::of(args, kSlots / kTileSlots, N);
      const Grid grid{dim3(tiling.blocks()), kThreads, sizeof(Shared<N>), true};
      start(convolve<decltype(math), N>, grid, launch, args, tiling);
    });
  });
}

}  // namespace sparsepool
