// What depthwise convolution does in the same way on every device: the weight's order, and how the sum for
// its gradient is cut up.
#pragma once

#include <algorithm>

#include "interface/depthwise.h"

namespace sparsepool {

// The kernels hold the weight as [offsets, channels], in the table's order. Where element i of that lies.
template <typename Args>
HOST_DEVICE int64_t weight_index(const Args& args, int64_t i, bool flip = false) {
  const int offsets = args.table.offsets, offset = i / args.channels;
  return i % args.channels * offsets + (flip ? offsets - 1 - offset : offset);
}

// The slots are cut into pieces of this many, which are dealt out to the parts in turn.
constexpr int kDepthwisePiece = 1024;

// A call's arguments, with room for each part's sums. Their number depends on the sizes alone, so the result
// is reproducible.
struct PartialSums : DepthwiseWeightGradArgs {
  static constexpr int kMostValues = 1 << 23;

  int64_t weights;
  int parts;
  float* partials;  // [parts, offsets, channels]

  PartialSums(const DepthwiseWeightGradArgs& args, const Launch& launch)
      : DepthwiseWeightGradArgs(args),
        weights(int64_t{table.offsets} * channels),
        parts(std::min<int64_t>(ceil_div(table.slots, kDepthwisePiece), ceil_div(kMostValues, weights))),
        partials(launch.scratch<float>(parts * weights)) {}
};

}  // namespace sparsepool
