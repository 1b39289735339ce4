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

// These loops wait on memory, and many small blocks hide that better than many loads a thread.
constexpr int kNeighborThreads = 128, kNeighborBlocks = 9;

struct alignas(8) Link {
  int32_t row;
  int offset;
};

// A block's slots, a multiple of 4, and how many offsets of each its shared memory can list at a time.
struct Listing {
  int slots, offsets;
};

// Most of a table is empty, so a block first lists what its slots have under the offsets from `begin` on.
// A warp takes four slots at a time, with a lane for each offset.
__device__ __forceinline__ void list_links(const Table& table, Listing listing, int begin, Link* lists,
                                           int* counts) {
  const int lane = lane_index(), end = min(begin + listing.offsets, table.offsets);
  const int64_t first = int64_t{blockIdx.x} * listing.slots;
  for (int slot = threadIdx.x / 32 * 4; slot < listing.slots && first + slot < table.slots;
       slot += kNeighborThreads / 32 * 4) {
    int found[4] = {};
    for (int offset = begin + lane; offset - lane < end; offset += 32) {
      Pack<int32_t, 4> rows{-1, -1, -1, -1};
      if (offset < end && table.neighbors)
        rows = rows.load(table.neighbors + offset * table.pitch + first + slot);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int32_t row = table.neighbors || offset > 0 ? rows.values[i] : first + slot + i;
        const uint32_t present = __ballot_sync(kAllLanes, row >= 0);
        const int place = found[i] + count_before_lane(present);
        if (row >= 0) lists[(slot + i) * listing.offsets + place] = {row, offset};
        found[i] += __popc(present);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (lane == i) counts[slot + i] = found[i];
    }
  }
}

// Loads several neighbours before it uses any, so that it waits for memory only once for them.
template <typename Reducer>
__device__ __forceinline__ void reduce_list(Reducer& reducer, const Link* list, int count) {
  using Loaded = typename Reducer::Loaded;
  constexpr int kInFlight = sizeof(Loaded) <= 16 ? 4 : 2;
  for (; count > 0; count -= kInFlight, list += kInFlight) {
    Loaded loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i < count) loaded[i] = reducer.load(list[i].row);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i < count) reducer.add(loaded[i], list[i].offset);
    }
  }
}

template <typename Reducer, int kWidth, typename Args>
__global__ void __launch_bounds__(kNeighborThreads, blocks_that_fit(kNeighborThreads, kNeighborBlocks))
    reduce_block(const __grid_constant__ Args args, Listing listing) {
  extern __shared__ Link lists[];  // [slots, offsets], then the length of each
  int* counts = reinterpret_cast<int*>(lists + listing.slots * listing.offsets);
  const Table& table = args.table;
  const int64_t first = int64_t{blockIdx.x} * listing.slots;
  const unsigned packs = args.channels / kWidth;
  const unsigned items = min(int64_t{listing.slots}, table.slots - first) * packs;

  for (unsigned item = threadIdx.x; item - threadIdx.x < items; item += kNeighborThreads) {
    const int slot = item / packs;
    const int row = item < items ? row_of(table, first + slot) : -1;
    Reducer reducer(args, item % packs * kWidth);
    for (int begin = 0; begin < table.offsets; begin += listing.offsets) {
      if (item == threadIdx.x || listing.offsets < table.offsets) {
        __syncthreads();
        list_links(table, listing, begin, lists, counts);
        __syncthreads();
      }
      if (item < items) reduce_list(reducer, lists + slot * listing.offsets, counts[slot]);
    }
    if (item < items) reducer.finish(row);
  }
}

// Three packs a thread repay the wait for the table. If their lists would not fit, a thread has one pack, and
// the offsets come in turns.
inline Listing listing_for(int offsets, int packs) {
  constexpr int kMostLinks = 1792;
  const auto slots_for = [&](int packs_each) {
    return std::max(packs_each * kNeighborThreads / packs / 4, 1) * 4;
  };
  if (slots_for(3) * offsets <= kMostLinks) return {slots_for(3), offsets};
  return {slots_for(1), std::min(offsets, kMostLinks / slots_for(1))};
}

// `args` has `features`, `dtype`, `channels`, `table` and `out`. Whatever else a Reducer reads in packs must
// be aligned.
template <template <typename, int> class Reducer, typename Args>
void reduce_neighbors(const Args& args, const Launch& launch) {
  with_packs(args.dtype, args.channels, aligned_to_16(args.features, args.out), [&](auto zero, auto width) {
    constexpr int kWidth = decltype(width)::value;
    const Listing listing = listing_for(args.table.offsets, args.channels / kWidth);
    const int shared_bytes = listing.slots * (listing.offsets * sizeof(Link) + sizeof(int));
    const Grid grid{dim3(ceil_div(args.table.slots, listing.slots)), kNeighborThreads, shared_bytes};
    start(reduce_block<Reducer<decltype(zero), kWidth>, kWidth, Args>, grid, launch, args, listing);
  });
}

// A pack as it lay in memory. The compiler would give each 16-bit value of a waiting Pack its own register.
template <typename T, int N>
struct alignas(Pack<T, N>) Bits {
  using Word = std::conditional_t < sizeof(T) * N<4, uint16_t, uint32_t>;
  Word words[sizeof(T) * N / sizeof(Word)];

  __device__ T at(int i) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(words) + i * sizeof(T), sizeof(T));
    return value;
  }
  __device__ float operator[](int i) const { return at(i); }
};

// One pack of each row of a matrix. Counting in bytes makes an address one instruction, and these loops have
// few others.
template <typename T, int N>
class Column {
 public:
  __device__ Column(const void* matrix, unsigned channels, unsigned channel)
      : top_(static_cast<char*>(const_cast<void*>(matrix)) + channel * sizeof(T)),
        pitch_(channels * sizeof(T)) {}

  __device__ Bits<T, N> operator[](int row) const { return *reinterpret_cast<const Bits<T, N>*>(at(row)); }
  __device__ void store(int row, const Pack<T, N>& pack) const { pack.store(reinterpret_cast<T*>(at(row))); }

 private:
  __device__ char* at(unsigned row) const { return top_ + uint64_t{row} * pitch_; }

  char* top_;
  unsigned pitch_;
};

// What every Reducer has: its place in the rows, and a float for each of its channels.
template <typename T, int N, typename Args>
struct ChannelPack {
  const Args& args;
  const int channel;
  float values[N] = {};

  __device__ ChannelPack(const Args& args, int channel) : args(args), channel(channel) {}

  template <typename U = T>
  __device__ Column<U, N> column(const void* matrix) const {
    return Column<U, N>(matrix, args.channels, channel);
  }
  __device__ Bits<T, N> features(int row) const { return column(args.features)[row]; }
  __device__ void store(int row) const { column(args.out).store(row, Pack<T, N>::of(values)); }
};

}  // namespace sparsepool
