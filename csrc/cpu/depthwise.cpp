// Depthwise convolution, and its weight gradient.
#include "interface/depthwise.h"

#include "cpu/neighbors.h"

namespace sparsepool {
namespace {

template <typename T>
void add_products(const T* a, const T* b, int channels, float* sums) {
  for (int c = 0; c < channels; ++c) sums[c] += a[c] * b[c];
}

template <typename T>
void convolve(const DepthwiseArgs& args, const Launch& launch) {
  const int64_t channels = args.channels;
  const T* features = static_cast<const T*>(args.features);
  const T* weight = static_cast<const T*>(args.weight);
  const auto reduce = [&](int64_t, const Links& links, float* sums) {
    if (args.bias) std::copy_n(args.bias, channels, sums);
    for (const Link& link : links) {
      add_products(weight + link.offset * channels, features + link.row * channels, channels, sums);
    }
  };
  reduce_neighbors(args.table, channels, static_cast<T*>(args.out), launch, reduce);
}

template <typename T>
void sum_part(const DepthwiseWeightGradArgs& args, int64_t part) {
  const Table& table = args.table;
  const int64_t channels = args.channels, step = int64_t{args.parts} * kDepthwisePiece;
  const T* features = static_cast<const T*>(args.features);
  float* sums = args.partials + part * table.offsets * channels;
  std::fill_n(sums, table.offsets * channels, 0.f);
  Links links(table);
  for (int64_t first = part * kDepthwisePiece; first < table.slots; first += step) {
    for (int64_t slot = first; slot < std::min(first + kDepthwisePiece, table.slots); ++slot) {
      const T* grad = static_cast<const T*>(args.grad) + row_of(table, slot) * channels;
      for (const Link& link : links.of(slot)) {
        add_products(grad, features + link.row * channels, channels, sums + link.offset * channels);
      }
    }
  }
}

}  // namespace

void depthwise(const DepthwiseArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) { convolve<decltype(zero)>(args, launch); });
}

void depthwise_weight_grad(const DepthwiseWeightGradArgs& args, const Launch& launch) {
  parallel_for(args.parts, 1, launch, [&](int64_t part, int64_t) {
    with_type(args.dtype, [&](auto zero) { sum_part<decltype(zero)>(args, part); });
  });
}

}  // namespace sparsepool
