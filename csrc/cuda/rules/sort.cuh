// A stable radix sort by a cooperative grid, least digit first.
#pragma once

#include "cuda/cooperative.cuh"

namespace sparsepool {

class Sorter {
 public:
  uint64_t* keys;
  int32_t* values = nullptr;
  int64_t* totals;  // for sum_before_warp
  Grid grid;

  Sorter(int64_t items, bool with_values, const Launch& launch)
      : grid(cooperative_grid_for(items, 2048, launch)), items_(items) {
    grid.shared_bytes =
        gpu_of(launch).architecture < 80 ? sizeof(Counts<kFewBits>) : sizeof(Counts<kMostBits>);
    const int64_t room = round_up(items, 32), blocks = grid.blocks.x;
    counts_ = launch.scratch<uint32_t>(blocks * (kMostBins + 2) + room * (with_values ? 6 : 4));
    totals = reinterpret_cast<int64_t*>(counts_ + blocks * kMostBins);
    keys = reinterpret_cast<uint64_t*>(totals + blocks);
    other_keys_ = keys + room;
    if (with_values) values = reinterpret_cast<int32_t*>(other_keys_ + room), other_values_ = values + room;
  }

  // Calls visit(i) for this thread's items. It may write those without waiting for the grid.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    const WarpRun own = run();
#pragma unroll 2
    for (uint32_t i = own.begin + lane_index(); i < own.end; i += 32) visit(i);
  }
  __device__ WarpRun run() const { return {items_, 32}; }

  // Room for a number an item, while no sort is under way.
  __device__ int32_t* spare() const { return reinterpret_cast<int32_t*>(other_keys_); }

  // Sorts by `bits` bits from `first_bit` up. Afterwards `keys` and `values` point at the result.
  __device__ void sort(int first_bit, int bits) {
    bits = max(bits, 1);
    const int passes = ceil_div(bits, kDigitBits), width = ceil_div(bits, passes);
#pragma unroll 1
    for (int done = 0; done < bits; done += width) pass(first_bit + done, min(width, bits - done));
  }

 private:
  // The counts of the longer digit do not fit the shared memory of sm_75.
  static constexpr int kFewBits = 8, kMostBits = 9, kMostBins = 1 << kMostBits;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  static constexpr int kDigitBits = kFewBits;
#else
  static constexpr int kDigitBits = kMostBits;
#endif
  static constexpr int kBins = 1 << kDigitBits, kParts = 4 * kCooperativeThreads / kMostBins, kBatch = 4;

  template <int kBits>
  struct alignas(16) Counts {
    // First each warp's count of a digit, then where its next one goes.
    uint32_t places[kCooperativeWarps][1 << kBits];
    // The counts in earlier blocks, and in the others.
    uint32_t before[kParts][1 << kBits], after[kParts][1 << kBits];
    uint32_t warp_totals[(1 << kBits) / 32];
  };
  static_assert(sizeof(Counts<kFewBits>) <= 60 * 1024 && sizeof(Counts<kMostBits>) <= 98 * 1024);
  using Shared = Counts<kDigitBits>;

  __device__ void pass(int shift, int width) {
    extern __shared__ __align__(16) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    uint32_t* const places = shared.places[warp_index()];
    const auto digit_of = [&](uint64_t key) { return uint32_t(key >> shift) & ((1 << width) - 1); };
    const WarpRun own = run();

    for (int bin = lane_index(); bin < kBins; bin += 32) places[bin] = 0;
    __syncwarp();
    for (uint32_t first = own.begin + lane_index(); first < own.end; first += 32 * kBatch) {
      uint64_t key[kBatch];
      load(keys, first, own.end, key);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i < own.end) atomicAdd(places + digit_of(key[i]), 1);
      }
    }
    __syncthreads();
    counts_to_places(shared, 1 << width);

    for (uint32_t first = own.begin; first < own.end; first += 32 * kBatch) {
      uint64_t key[kBatch];
      int32_t value[kBatch] = {};
      load(keys, first + lane_index(), own.end, key);
      if (values) load(values, first + lane_index(), own.end, value);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + 32 * i >= own.end) break;
        const bool exists = first + 32 * i + lane_index() < own.end;
        const uint32_t digit = digit_of(key[i]), alike = lanes_with(digit, exists);
        const uint32_t place = places[digit] + count_before_lane(alike);
        __syncwarp();
        if (exists) {
          if (alike >> lane_index() == 1) places[digit] = place + 1;
          other_keys_[place] = key[i];
          if (values) other_values_[place] = value[i];
        }
        __syncwarp();
      }
    }
    sync_grid();
    exchange(keys, other_keys_), exchange(values, other_values_);
  }

  // A digit's first place in a warp comes after all lesser digits, and after this digit in all earlier warps.
  __device__ void counts_to_places(Shared& shared, int bins) const {
    const int bin = threadIdx.x;
    if (bin < kBins) {
      uint32_t count = 0;
      for (int warp = 0; warp < kCooperativeWarps; ++warp) count += shared.places[warp][bin];
      counts_[blockIdx.x * kBins + bin] = count;
    }
    sync_grid();

    const int part = threadIdx.x / (kMostBins / 4), four = threadIdx.x % (kMostBins / 4) * 4;
    uint4 before{}, after{};
#pragma unroll 4
    for (int block = part; block < gridDim.x && four < bins; block += kParts) {
      const uint4 count = *reinterpret_cast<const uint4*>(counts_ + block * kBins + four);
      const auto add = [&](uint4& sum) {
        sum.x += count.x, sum.y += count.y, sum.z += count.z, sum.w += count.w;
      };
      block < blockIdx.x ? add(before) : add(after);
    }
    if (four < kBins) {
      *reinterpret_cast<uint4*>(&shared.before[part][four]) = before;
      *reinterpret_cast<uint4*>(&shared.after[part][four]) = after;
    }
    __syncthreads();

    uint32_t later = 0, up_to = 0;
    if (bin < kBins) {
      for (int i = 0; i < kParts; ++i) later += shared.after[i][bin], up_to += shared.before[i][bin];
      up_to = sum_up_to_lane(up_to + later);
      if (lane_index() == 31) shared.warp_totals[warp_index()] = up_to;
    }
    __syncthreads();
    if (bin < kBins) {
      uint32_t place = up_to - later;
      for (int warp = 0; warp < warp_index(); ++warp) place += shared.warp_totals[warp];
      for (int warp = 0; warp < kCooperativeWarps; ++warp) {
        const uint32_t count = shared.places[warp][bin];
        shared.places[warp][bin] = place;
        place += count;
      }
    }
    __syncthreads();
  }

  // A vote on each bit is faster than __match_any_sync when the digits differ.
  __device__ static uint32_t lanes_with(uint32_t digit, bool exists) {
    uint32_t alike = __ballot_sync(kAllLanes, exists);
#pragma unroll
    for (int bit = 0; bit < kDigitBits; ++bit) {
      const uint32_t ones = __ballot_sync(kAllLanes, digit >> bit & 1);
      alike &= digit >> bit & 1 ? ones : ~ones;
    }
    return alike;
  }

  template <typename T>
  __device__ static void load(const T* from, uint32_t first, uint32_t end, T (&to)[kBatch]) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) to[i] = first + 32 * i < end ? from[first + 32 * i] : 0;
  }

  template <typename T>
  __device__ static void exchange(T*& a, T*& b) {
    T* const held = a;
    a = b, b = held;
  }

  uint32_t items_;
  uint64_t* other_keys_;
  int32_t* other_values_ = nullptr;
  uint32_t* counts_;  // [blocks, kBins]
};

}  // namespace sparsepool
