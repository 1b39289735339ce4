// Split-K for the weight gradient, which is for each offset one long product over its pairs.
//
// The lists are cut into splits of about equal length. A block multiplies one split for one tile of the
// weight, and stores a partial sum. Its grid is tiles by splits.
#pragma once

#include <climits>

#include "cuda/conv/heuristics.cuh"
#include "cuda/copy.cuh"

namespace sparsepool {

struct SplitK {
  float* partials;  // [splits, out_channels, pitch]
  int2* ranges;     // [offsets]: each one's first split, and how many it has
  int splits;

  static SplitK of(const ConvWeightGradArgs& args, int splits, const Launch& launch) {
    const int64_t size = int64_t{splits} * args.out_channels * args.pitch;
    float* partials = launch.scratch<float>(size + 2 * args.pairs.offsets);
    return {partials, reinterpret_cast<int2*>(partials + size), splits};
  }

  __device__ float* of_block(const ConvWeightGradArgs& args, int first_out, int first_in) const {
    return partials + (int64_t{blockIdx.y} * args.out_channels + first_out) * args.pitch + first_in;
  }
};

SplitK multiply_with_wgmma(const ConvWeightGradArgs& args, const Target& target, const Launch& launch);
SplitK multiply_with_mma(const ConvWeightGradArgs& args, const Target& target, const Launch& launch);

__device__ __forceinline__ int list_of(const Pairs& pairs, int offset) {
  return pairs.mirrored ? min(offset, pairs.offsets - 1 - offset) : offset;
}

// Assigns `count` splits to the offsets by the lengths of their lists, which the host does not know. Each
// gets at least one, and the longest split is nearly as short as it can be. Whole warps call it.
class SplitPlanner {
 public:
  struct Assignment {
    int offset;  // negative for a split that nobody got
    int first, count;
  };

  __device__ SplitPlanner(const Pairs& pairs, int count) : pairs_(pairs) {
    const auto length_of = [&](int splits) { return uint32_t(min(total() / splits, int64_t{INT_MAX}) + 1); };
    uint32_t low = length_of(count), high = length_of(count - pairs.offsets + 1);
#pragma unroll 1
    for (int round = 0; round < 5; ++round) {
      length_ = low + (high - low) / 2;
      uint32_t needed = 0;
      for (int offset = lane_index(); offset < pairs.offsets; offset += 32) needed += splits_of(offset);
      (sum_over_warp(needed) <= count ? high : low) = length_;
    }
    length_ = high;
  }

  // The offset that got a split, and all that it got.
  __device__ Assignment assignment_of(int split) const {
    int before = 0;
    for (int first = 0; first < pairs_.offsets; first += 32) {
      const int own = first + lane_index() < pairs_.offsets ? splits_of(first + lane_index()) : 0;
      const int end = before + sum_up_to_lane(own), lane = __ffs(__ballot_sync(kAllLanes, end > split)) - 1;
      if (lane >= 0) {
        return {first + lane, __shfl_sync(kAllLanes, end - own, lane), __shfl_sync(kAllLanes, own, lane)};
      }
      before = __shfl_sync(kAllLanes, end, 31);
    }
    return {-1, 0, 0};
  }

 private:
  __device__ int64_t total() const {
    const int64_t* starts = pairs_.starts;
    const int centre = pairs_.offsets / 2;
    return !starts           ? pairs_.rows
           : pairs_.mirrored ? starts[centre] + starts[centre + 1]
                             : starts[pairs_.offsets];
  }

  __device__ uint32_t splits_of(int offset) const {
    const int list = list_of(pairs_, offset);
    const uint32_t pairs = pairs_.starts ? pairs_.starts[list + 1] - pairs_.starts[list] : pairs_.rows;
    return max(ceil_div(pairs, length_), 1u);
  }

  const Pairs& pairs_;
  uint32_t length_;
};

// A block's pairs, kPairs a step. An offset's splits take turns along its list. All blocks then move through
// space at one pace, and the rows that one has fetched are still in the cache for the others.
template <int kPairs>
class Split {
 public:
  // For a whole block.
  __device__ Split(const Pairs& pairs, const SplitK& split_k)
      : outputs_(pairs.outputs), inputs_(pairs.inputs), end_(pairs.rows) {
    const SplitPlanner::Assignment assignment = SplitPlanner(pairs, split_k.splits).assignment_of(blockIdx.y);
    exists = assignment.offset >= 0;
    if (!exists) return;
    if (thread_index() == 0 && blockIdx.y == assignment.first)
      split_k.ranges[assignment.offset] = {assignment.first, assignment.count};
    if (pairs.starts) {
      const int list = list_of(pairs, assignment.offset);
      if (list != assignment.offset) outputs_ = pairs.inputs, inputs_ = pairs.outputs;
      first_ = pairs.starts[list], end_ = pairs.starts[list + 1];
    }
    stride_ = assignment.count * kPairs;
    first_ += (blockIdx.y - assignment.first) * kPairs;
    if (first_ < end_) steps = ceil_div(uint32_t(end_ - first_), stride_);
  }

  bool exists;
  uint32_t steps = 0;

  // Starts to copy a pair's output row or input row into shared memory. Past the end it is -1.
  __device__ void fetch(int32_t& to, uint32_t step, int pair, bool input) const {
    const int64_t place = first_ + uint64_t{step} * stride_ + pair;
    if (inputs_ && place < end_) {
      copy_word(shared_address(&to), (input ? inputs_ : outputs_) + place);
    } else {
      to = place < end_ ? place : -1;
    }
  }

 private:
  const int32_t *outputs_, *inputs_;  // null if each row is paired with itself
  int64_t first_ = 0, end_;
  uint32_t stride_ = 0;
};

}  // namespace sparsepool
