// Depthwise convolution, and its weight gradient.
#include "common/depthwise.h"

#include <vector>

#include "cpu/neighbors.h"

namespace sparsepool {
namespace {

template <typename T>
void convolve(const DepthwiseArgs& args, const Launch& launch) {
  const int64_t channels = args.channels;
  const T* features = static_cast<const T*>(args.features);
  T* weight = launch.scratch<T>(args.table.offsets * channels);
  for (int64_t i = 0; i < args.table.offsets * channels; ++i)
    weight[i] = read(args.weight, weight_index(args, i, args.flip));
  float* bias = launch.scratch<float>(channels);
  for (int c = 0; c < channels; ++c) bias[c] = args.bias ? read(args.bias, c) : 0;
  reduce_neighbors<T>(args, launch, [=](int64_t, Links links, int c, int lanes) {
    Vector sum = load(bias + c, lanes);
    for (const auto [offset, row] : links) {
      sum += load(weight + offset * channels + c, lanes) * load(features + row * channels + c, lanes);
    }
    return sum;
  });
}

template <typename T>
void sum_part(const PartialSums& args, int64_t part) {
  const Table& table = args.table;
  const int64_t channels = args.channels, step = int64_t{args.parts} * kDepthwisePiece;
  const T* features = static_cast<const T*>(args.features);
  const T* grad = static_cast<const T*>(args.grad);
  float* sums = args.partials + part * args.weights;
  const auto add_row = [=](int64_t output, Links links) {
    for_each_vector(channels, [&](int c, int lanes) {
      const Vector factor = load(grad + output * channels + c, lanes);
      for (const auto [offset, row] : links) {
        float* sum = sums + offset * channels + c;
        store(sum, load(sum, lanes) + factor * load(features + row * channels + c, lanes), lanes);
      }
    });
  };
  std::fill_n(sums, args.weights, 0.f);
  for (int64_t first = part * kDepthwisePiece; first < table.slots; first += step) {
    for_each_slot(table, first, std::min(first + kDepthwisePiece, table.slots), features, grad, channels,
                  add_row);
  }
}

void add_parts(const PartialSums& args) {
  std::vector<double> totals(args.weights);
  for (int part = 0; part < args.parts; ++part) {
    for (int64_t i = 0; i < args.weights; ++i) totals[i] += args.partials[part * args.weights + i];
  }
  for (int64_t i = 0; i < args.weights; ++i) write(args.out, weight_index(args, i), totals[i]);
}

}  // namespace

void depthwise(const DepthwiseArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) { convolve<decltype(zero)>(args, launch); });
}

void depthwise_weight_grad(const DepthwiseWeightGradArgs& args, const Launch& launch) {
  const PartialSums sums(args, launch);
  parallel_for(sums.parts, 1, launch, [&](int64_t part, int64_t) {
    with_type(args.dtype, [&](auto zero) { sum_part<decltype(zero)>(sums, part); });
  });
  add_parts(sums);
}

}  // namespace sparsepool
