// Depthwise convolution, and its weight gradient.
#include "interface/depthwise.h"

#include "cpu/neighbors.h"

namespace sparsepool {
namespace {

template <typename T>
void convolve(const DepthwiseArgs& args, const Launch& launch) {
  const int64_t channels = args.channels;
  const T* features = static_cast<const T*>(args.features);
  T* weight = launch.scratch<T>(args.table.offsets * channels);
  for (int64_t i = 0; i < args.table.offsets * channels; ++i)
    weight[i] = read(args.weight, weight_index(args, i));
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
void sum_part(const DepthwiseWeightGradArgs& args, int64_t part) {
  const Table& table = args.table;
  const int64_t channels = args.channels, step = int64_t{args.parts} * kDepthwisePiece;
  const T* features = static_cast<const T*>(args.features);
  const T* grad = static_cast<const T*>(args.grad);
  float* sums = args.partials + part * table.offsets * channels;
  const auto add_row = [=](int64_t output, Links links) {
    for_each_vector(channels, [&](int c, int lanes) {
      const Vector factor = load(grad + output * channels + c, lanes);
      for (const auto [offset, row] : links) {
        float* sum = sums + offset * channels + c;
        store(sum, load(sum, lanes) + factor * load(features + row * channels + c, lanes), lanes);
      }
    });
  };
  std::fill_n(sums, table.offsets * channels, 0.f);
  for (int64_t first = part * kDepthwisePiece; first < table.slots; first += step) {
    for_each_slot(table, first, std::min(first + kDepthwisePiece, table.slots), features, grad, channels,
                  add_row);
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
