// A block's x runs along the channels, in packs. Its y is lanes that share the items of a piece or a group.
#include "common/active_pooling.h"
#include "common/exponential.h"
#include "cuda/launch.cuh"
#include "cuda/packs.cuh"

namespace sparsepool {
namespace {

constexpr int kMaxThreads = 256;
// Told nothing of this, the compiler saves registers by waiting for each load in turn.
constexpr int kLeastBlocks = 3;
constexpr int kRowsInFlight = 8;
constexpr int kPartialsInFlight = 4;
constexpr int kSpreadRows = 4;  // for each thread

// Wide rows are cut into equal strips of up to a warp's packs. Consecutive blocks take a row's strips.
struct Strips {
  int packs, count, width;

  explicit Strips(int packs) : packs(packs), count(ceil_div(packs, 32)), width(ceil_div(packs, count)) {}

  __device__ int pack() const { return blockIdx.x % count * width + threadIdx.x; }
  __device__ int64_t block() const { return blockIdx.x / count; }

  Grid grid(int64_t blocks, int lanes, int depth = 1) const {
    return {dim3(static_cast<unsigned>(blocks * count)), dim3(width, lanes, depth)};
  }

  // The greatest power of 2 that neither exceeds `wanted` nor makes over `threads`.
  int lanes(int64_t wanted, int threads) const {
    int lanes = 1;
    while (2 * lanes <= wanted && 2 * lanes * width <= threads) lanes *= 2;
    return lanes;
  }
};

template <typename T, int N, typename Reducer>
struct Accumulator {
  using Partial = Pack<Reducer, N>;

  const Tree<Reducer>& args;
  int channel;
  Partial own;

  __device__ Accumulator(const Tree<Reducer>& args, int pack) : args(args), channel(pack * N) {
#pragma unroll
    for (Reducer& value : own.values) value = Reducer::empty();
  }

  __device__ Partial& partial(const Level& level, int64_t item) const {
    return *reinterpret_cast<Partial*>(args.partial(level, item) + channel);
  }

  __device__ void join(const Partial other) {
#pragma unroll
    for (int j = 0; j < N; ++j) own.values[j].join(other.values[j]);
  }

  // Loads past a run's end repeat its last item, so that no branch comes between them and they all start at
  // once. A repeat does a maximum no harm.
  __device__ void join_if(bool exists, int j, Reducer other) {
    own.values[j].join(exists || std::is_same_v<Reducer, Max> ? other : Reducer::empty());
  }

  __device__ void add_rows(const Run& run) {
    const int lanes = blockDim.y;
    for (int first = threadIdx.y; first < run.count; first += kRowsInFlight * lanes) {
      int32_t rows[kRowsInFlight];
      Pack<T, N> loaded[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i)
        rows[i] = args.groups.order[run[min(first + i * lanes, run.count - 1)]];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        loaded[i] = Pack<T, N>::load(static_cast<const T*>(args.features) + int64_t{rows[i]} * args.channels +
                                     channel);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < N; ++j)
          join_if(first + i * lanes < run.count, j, Reducer::of(loaded[i][j], rows[i]));
      }
    }
  }

  __device__ void add(const Level& level, const Run& run) {
    if (level.span == 1) return add_rows(run);
    const int lanes = blockDim.y;
#pragma unroll 1
    for (int first = threadIdx.y; first < run.count; first += kPartialsInFlight * lanes) {
      Partial loaded[kPartialsInFlight];
#pragma unroll
      for (int i = 0; i < kPartialsInFlight; ++i)
        loaded[i] = partial(level, run[min(first + i * lanes, run.count - 1)]);
#pragma unroll
      for (int i = 0; i < kPartialsInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < N; ++j) join_if(first + i * lanes < run.count, j, loaded[i].values[j]);
      }
    }
  }

  // Leaves the result in lane 0. The whole block must call it.
  __device__ void join_lanes() {
    __shared__ Partial shared[kMaxThreads];
    Partial* slot = shared + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
      if (threadIdx.y >= half && threadIdx.y < 2 * half) *slot = own;
      __syncthreads();
      if (threadIdx.y < half) join(slot[half * blockDim.x]);
    }
  }
};

// A block for each item of the level above `below`.
template <typename T, int N, typename Reducer>
__global__ void __launch_bounds__(kMaxThreads, kLeastBlocks)
    pool_pieces(Tree<Reducer> args, Strips strips, Level below) {
  const Level level = below.above();
  if (!level.is_in_one_group(args.groups, strips.block())) return;
  const bool active = strips.pack() < strips.packs;
  Accumulator<T, N, Reducer> total(args, strips.pack());
  if (active) total.add(below, piece_below(strips.block()));
  total.join_lanes();
  if (active && threadIdx.y == 0) total.partial(level, strips.block()) = total.own;
}

// A block's z runs over groups.
template <typename T, int N, typename Reducer>
__global__ void __launch_bounds__(kMaxThreads, kLeastBlocks) pool_groups(Tree<Reducer> args, Strips strips) {
  const int64_t group = strips.block() * blockDim.z + threadIdx.z;
  const bool active = strips.pack() < strips.packs && group < args.groups.count;
  Accumulator<T, N, Reducer> total(args, strips.pack());
  if (active)
    cover_group(args.groups, group, [&](const Level& level, const Run& run) { total.add(level, run); });
  total.join_lanes();
  if (!active || threadIdx.y != 0) return;
  const int64_t at = group * args.channels + total.channel;
  const int rows = size_of_group(args.groups, group);
  float results[N];
#pragma unroll
  for (int j = 0; j < N; ++j) results[j] = total.own.values[j].finish(args, rows, at + j);
  Pack<T, N>::of(results).store(static_cast<T*>(args.out) + at);
}

template <typename T, int N, typename Reducer>
void pool(const Tree<Reducer>& args, const Launch& launch) {
  const Strips strips(args.channels / N);
  // Rows want few lanes with many loads each. The few partials above them want a short wait.
  for (Level below(args.groups); below.items >= kPoolingPiece; below = below.above()) {
    const int lanes = strips.lanes(kPoolingPiece / 4, below.span == 1 ? kMaxThreads / 2 : kMaxThreads);
    start(pool_pieces<T, N, Reducer>, strips.grid(below.above().items, lanes), launch, args, strips, below);
  }
  const int lanes = strips.lanes(args.groups.entries / args.groups.count / kRowsInFlight, kMaxThreads);
  const int depth = std::min(kMaxThreads / (strips.width * lanes), 64);  // CUDA's limit on z
  start(pool_groups<T, N, Reducer>, strips.grid(ceil_div(args.groups.count, depth), lanes, depth), launch,
        args, strips);
}

// A row without a group reads group 0, so that here too no branch comes between the loads.
template <typename T, int N, bool kMax>
__global__ void __launch_bounds__(kMaxThreads, kLeastBlocks)
    spread_rows(SpreadGroupsArgs args, Strips strips) {
  if (strips.pack() >= strips.packs) return;
  const int channel = strips.pack() * N;
  const int64_t first = strips.block() * kSpreadRows * blockDim.y + threadIdx.y;
  int32_t owners[kSpreadRows];
#pragma unroll
  for (int i = 0; i < kSpreadRows; ++i)
    owners[i] = args.groups.owners[min(first + i * blockDim.y, args.rows - 1)];
  Pack<T, N> pooled[kSpreadRows];
  Pack<int32_t, N> winners[kSpreadRows];
  int sizes[kSpreadRows];
#pragma unroll
  for (int i = 0; i < kSpreadRows; ++i) {
    const int64_t group = is_group(args.groups, owners[i]) ? owners[i] : 0,
                  at = group * args.channels + channel;
    pooled[i] = Pack<T, N>::load(static_cast<const T*>(args.pooled) + at);
    if (kMax) winners[i] = Pack<int32_t, N>::load(args.winners + at);
    sizes[i] = !kMax && args.mode == PoolingMode::mean ? size_of_group(args.groups, group) : 1;
  }
#pragma unroll
  for (int i = 0; i < kSpreadRows; ++i) {
    const int64_t row = first + i * blockDim.y;
    const bool owned = is_group(args.groups, owners[i]);
    const float scale = kMax ? 1 : fast_reciprocal(sizes[i]);
    float results[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      results[j] =
          owned && (!kMax || winners[i].values[j] == static_cast<int32_t>(row)) ? pooled[i][j] * scale : 0;
    }
    if (row < args.rows)
      Pack<T, N>::of(results).store(static_cast<T*>(args.out) + row * args.channels + channel);
  }
}

__global__ void read_table_slots(ReadPoolingTableArgs args, int64_t slots) {
  const int64_t sample = thread_index() / slots;
  if (sample >= args.samples) return;
  read_table_slot(args, sample, thread_index() % slots,
                  [](int32_t& owner, int32_t claimant) { return atomicExch(&owner, claimant); });
}

}  // namespace

void active_pooling(const ActivePoolingArgs& args, const Launch& launch) {
  if (args.channels == 0 || args.groups.count == 0) return;
  with_packs(args.dtype, args.channels, aligned_to_16(args.features, args.out), [&](auto zero, auto width) {
    using T = decltype(zero);
    args.mode == PoolingMode::max ? pool<T, width>(Tree<Max>(args, launch), launch)
                                  : pool<T, width>(Tree<Sum>(args, launch), launch);
  });
}

void spread_groups(const SpreadGroupsArgs& args, const Launch& launch) {
  if (args.channels == 0) return;
  with_packs(args.dtype, args.channels, aligned_to_16(args.pooled, args.out), [&](auto zero, auto width) {
    const Strips strips(args.channels / width);
    const int lanes = strips.lanes(kMaxThreads, kMaxThreads);
    using T = decltype(zero);
    const auto kernel =
        args.mode == PoolingMode::max ? spread_rows<T, width, true> : spread_rows<T, width, false>;
    start(kernel, strips.grid(ceil_div(args.rows, lanes * kSpreadRows), lanes), launch, args, strips);
  });
}

void read_pooling_table(const ReadPoolingTableArgs& args, const Launch& launch) {
  const int64_t slots =
      std::max<int64_t>(args.max_active, 1);  // a count is checked even with no row after it
  start(read_table_slots, grid_for(args.samples * slots), launch, args, slots);
}

}  // namespace sparsepool
