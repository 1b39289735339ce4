// The weight gradient is, for each offset, one long product over its pairs.
//
// The lists are cut into shares of about equal length. A block multiplies one share for one tile of the
// weight. Its grid is tiles by shares.
#pragma once

#include "cuda/conv/copy.cuh"
#include "cuda/launch.cuh"
#include "interface/conv.h"

namespace sparsepool {

struct Products {
  float* sums;  // [shares, out_channels, pitch]
  int shares;

  // Blocks come in whole waves, with a few shares an offset to even out the lists. But none should have so
  // few pairs that storing its sums takes longer.
  static Products plan(const ConvWeightGradArgs& args, int tiles, int resident, const Launch& launch) {
    const int offsets = args.pairs.offsets, wave = resident * gpu_of(launch).multiprocessors;
    const int64_t filling = round_up(int64_t{offsets + std::min(2 * offsets, 1024)} * tiles, wave) / tiles;
    const int shares = std::min(filling, offsets + args.pairs.rows * offsets / 1024);
    return {launch.scratch<float>(int64_t{shares} * args.out_channels * args.pitch), shares};
  }

  __device__ float* of_block(const ConvWeightGradArgs& args, int first_out, int first_in) const {
    return sums + (int64_t{blockIdx.y} * args.out_channels + first_out) * args.pitch + first_in;
  }
};

Products multiply_with_wgmma(const ConvWeightGradArgs& args, const Launch& launch);  // 16-bit types
Products multiply_with_mma(const ConvWeightGradArgs& args, const Launch& launch);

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

// A block's pairs, kPairs a step. An offset's shares take turns along its list. All blocks then move through
// space at one pace, and the rows that one has fetched are still in the cache for the others.
template <int kPairs>
class Share {
 public:
  // For a whole block.
  __device__ explicit Share(const Pairs& pairs)
      : outputs_(pairs.outputs), inputs_(pairs.inputs), end_(pairs.rows) {
    const Shares shares(pairs, gridDim.y);
    const int offset = shares.offset_of(blockIdx.y), opposite = pairs.offsets - 1 - offset;
    exists = offset < pairs.offsets;
    if (!exists) return;
    if (pairs.starts) {
      const bool swapped = pairs.mirrored && opposite < offset;
      if (swapped) outputs_ = pairs.inputs, inputs_ = pairs.outputs;
      first_ = pairs.starts[swapped ? opposite : offset],
      end_ = pairs.starts[1 + (swapped ? opposite : offset)];
    }
    const int first_share = shares.first_of(offset);
    stride_ = (shares.first_of(offset + 1) - first_share) * kPairs;
    first_ += (blockIdx.y - first_share) * kPairs;
    if (first_ < end_) steps = ceil_div(end_ - first_, stride_);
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
