// Pooling over windows, and its gradient.
#include "common/pooling.h"

#include <cmath>

#include "cpu/neighbors.h"

namespace sparsepool {
namespace {

template <typename T>
void sum(const PoolingArgs& args, int64_t row, const Links& links, float* sums) {
  const int channels = args.channels, count = links.size();
  for (const Link& link : links) {
    const T* from = static_cast<const T*>(args.features) + link.row * channels;
    for (int c = 0; c < channels; ++c) sums[c] += from[c];
  }
  if (args.counts) args.counts[row] = count;
  if (args.mode != WindowMode::mean || count == 0) return;
  for (int c = 0; c < channels; ++c) sums[c] /= count;
}

template <typename T>
void max(const PoolingArgs& args, int64_t row, const Links& links, float* best) {
  const int channels = args.channels;
  int16_t* winners = args.winners ? args.winners + row * channels : nullptr;
  if (winners) std::fill_n(winners, channels, links.size() ? links.begin()->offset : -1);
  if (links.size()) std::fill_n(best, channels, -INFINITY);
  for (const Link& link : links) {
    const T* from = static_cast<const T*>(args.features) + link.row * channels;
    const int16_t offset = link.offset;
    for (int c = 0; winners && c < channels; ++c) winners[c] = beats(from[c], best[c]) ? offset : winners[c];
    for (int c = 0; c < channels; ++c) best[c] = beats(from[c], best[c]) ? float{from[c]} : best[c];
  }
}

template <typename T>
void shares(const PoolingArgs& args, const Links& links, float* sums) {
  const int channels = args.channels;
  for (const Link& link : links) {
    const T* grad = static_cast<const T*>(args.features) + link.row * channels;
    if (args.mode == WindowMode::max) {
      const int16_t* winners = args.winners + link.row * channels;
      for (int c = 0; c < channels; ++c) {
        const float value = grad[c];
        sums[c] += winners[c] == link.offset ? value : 0.f;
      }
    } else {
      const float share = args.mode == WindowMode::mean ? 1.f / std::max(args.counts[link.row], 1) : 1.f;
      for (int c = 0; c < channels; ++c) sums[c] += grad[c] * share;
    }
  }
}

}  // namespace

void pooling(const PoolingArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto reduce = args.mode == WindowMode::max ? max<T> : sum<T>;
    reduce_neighbors(
        args.table, args.channels, static_cast<T*>(args.out), launch,
        [&](int64_t row, const Links& links, float* values) { reduce(args, row, links, values); });
  });
}

void pooling_grad(const PoolingArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    reduce_neighbors(args.table, args.channels, static_cast<T*>(args.out), launch,
                     [&](int64_t, const Links& links, float* sums) { shares<T>(args, links, sums); });
  });
}

}  // namespace sparsepool
