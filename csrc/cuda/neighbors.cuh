// The loop of the layers that keep their channels apart: each output row reduces its neighbours' rows.
//
// A thread has one pack of one row's channels, and a Reducer says what it does with them:
//
//   Reducer(args, channel)
//   Loaded load(row)           reads what it needs of a neighbour
//   void add(loaded, offset)   is called by ascending offset
//   void finish(row)           writes the result
#pragma once

#include "common/table.h"
#include "cuda/launch.cuh"
#include "cuda/packs.cuh"

namespace sparsepool {

constexpr int kNeighborThreads = 256;

// Most of a table is empty. So a block first reads its part once, coalesced, into a bit for each entry, and
// its threads then visit the set bits alone.
__device__ __forceinline__ void mark_neighbors(const Table& table, int64_t first, int slots,
                                               uint32_t* masks) {
  const int bytes = ceil_div(table.offsets, 32) * 4;
  for (int item = threadIdx.x; item < bytes * slots; item += kNeighborThreads) {
    const int byte = item / slots, slot = item % slots;
    int32_t rows[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      rows[i] = byte * 8 + i < table.offsets ? neighbor_of(table, byte * 8 + i, first + slot) : -1;
    }
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bits |= (rows[i] >= 0) << i;
    reinterpret_cast<uint8_t*>(masks + byte / 4 * slots + slot)[byte % 4] = bits;
  }
  __syncthreads();
}

template <typename Reducer, int kWidth, typename Args>
__global__ void __launch_bounds__(kNeighborThreads, 4)
    reduce_neighbors_of_block(const __grid_constant__ Args args, int block_slots) {
  constexpr int kInFlight = 4;         // neighbours that are loaded before any is used
  extern __shared__ uint32_t masks[];  // [ceil(offsets / 32), slots]
  const Table& table = args.table;
  const int64_t first = int64_t{blockIdx.x} * block_slots;
  const int slots = min(int64_t{block_slots}, table.slots - first);
  const unsigned packs = args.channels / kWidth;
  mark_neighbors(table, first, slots, masks);

  for (unsigned item = threadIdx.x; item < slots * packs; item += kNeighborThreads) {
    const int slot = item / packs, row = row_of(table, first + slot);
    Reducer reducer(args, item % packs * kWidth);
    for (int word = 0; word * 32 < table.offsets; ++word) {
      for (uint32_t mask = masks[word * slots + slot]; mask;) {
        // Places past the last neighbour load the first again, since branches would take the loads in turn.
        const int count = __popc(mask);
        int offsets[kInFlight], rows[kInFlight];
        typename Reducer::Loaded loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i, mask &= mask - 1) {
          offsets[i] = i == 0 || mask ? word * 32 + __ffs(mask) - 1 : offsets[0];
          rows[i] = neighbor_of(table, offsets[i], first + slot);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) loaded[i] = reducer.load(rows[i]);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (i < count) reducer.add(loaded[i], offsets[i]);
        }
      }
    }
    reducer.finish(row);
  }
}

// `args` has `features`, `dtype`, `channels`, `table` and `out`. Whatever else a Reducer reads in packs must
// be aligned.
template <template <typename, int> class Reducer, typename Args>
void reduce_neighbors(const Args& args, const Launch& launch) {
  if (args.channels == 0) return;
  with_packs(args.dtype, args.channels, aligned_to_16(args.features, args.out), [&](auto zero, auto width) {
    constexpr int kWidth = decltype(width)::value;
    // A few packs a thread repay the wait for the table, which is still in the first-level cache for them.
    constexpr int kBlockPacks = 3 * kNeighborThreads, kMostWords = 8192;
    const int words = ceil_div(args.table.offsets, 32);
    const int slots =
        std::min(round_up(ceil_div(kBlockPacks, args.channels / kWidth), 8), kMostWords / words);
    const Grid grid{dim3(ceil_div(args.table.slots, slots)), kNeighborThreads, 4 * words * slots};
    start(reduce_neighbors_of_block<Reducer<decltype(zero), kWidth>, kWidth, Args>, grid, launch, args,
          slots);
  });
}

// What every Reducer has: its place in the rows, and a float for each of its channels.
template <typename T, int N, typename Args>
struct Reduction {
  using Values = Pack<T, N>;

  const Args& args;
  const int channel;
  float values[N] = {};

  __device__ Reduction(const Args& args, int channel) : args(args), channel(channel) {}

  __device__ int64_t at(int row) const { return int64_t{row} * args.channels + channel; }
  __device__ Values features(int row) const {
    return Values::load(static_cast<const T*>(args.features) + at(row));
  }
  __device__ void store(int row) const { Values::of(values).store(static_cast<T*>(args.out) + at(row)); }
};

}  // namespace sparsepool
