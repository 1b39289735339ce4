// Pooling over windows, and its gradient.
#include "interface/pooling.h"

#include <cmath>

#include "cpu/neighbors.h"

namespace sparsepool {
namespace {

using Winners = int16_t __attribute__((vector_size(kLanes * sizeof(int16_t))));

template <typename T>
Vector features_at(const PoolingArgs& args, int64_t row, int c, int lanes) {
  return load(static_cast<const T*>(args.features) + row * args.channels + c, lanes);
}

template <typename T>
void sum(const PoolingArgs& args, const Launch& launch) {
  reduce_neighbors<T>(args, launch, [args](int64_t output, Links links, int c, int lanes) {
    Vector total{};
    for (const Link& link : links) total += features_at<T>(args, link.row, c, lanes);
    if (args.counts) args.counts[output] = links.count;
    return args.mode == WindowMode::mean && links.count ? total / float(links.count) : total;
  });
}

template <typename T>
void max(const PoolingArgs& args, const Launch& launch) {
  reduce_neighbors<T>(args, launch, [args](int64_t output, Links links, int c, int lanes) {
    Vector best = Vector{} - (links.count ? INFINITY : 0);
    Mask holders = Mask{} + (links.count ? links.first->offset : -1);
    for (const auto [offset, row] : links) {
      const Vector value = features_at<T>(args, row, c, lanes);
      const Mask wins = ~(value <= best) & (best == best);
      best = wins ? value : best;
      holders = wins ? Mask{} + offset : holders;
    }
    const Winners winners = __builtin_convertvector(holders, Winners);
    if (args.winners)
      std::memcpy(args.winners + output * args.channels + c, &winners, lanes * sizeof(int16_t));
    return best;
  });
}

template <typename T>
void mean_shares(const PoolingArgs& args, const Launch& launch) {
  reduce_neighbors<T>(args, launch, [args](int64_t, Links links, int c, int lanes) {
    Vector total{};
    for (const Link& link : links) {
      total += features_at<T>(args, link.row, c, lanes) / float(std::max(args.counts[link.row], 1));
    }
    return total;
  });
}

template <typename T>
void max_shares(const PoolingArgs& args, const Launch& launch) {
  reduce_neighbors<T>(args, launch, [args](int64_t, Links links, int c, int lanes) {
    Vector total{};
    for (const auto [offset, row] : links) {
      Winners winners{};
      std::memcpy(&winners, args.winners + row * args.channels + c, lanes * sizeof(int16_t));
      total += keep(__builtin_convertvector(winners, Mask) == offset, features_at<T>(args, row, c, lanes));
    }
    return total;
  });
}

}  // namespace

void pooling(const PoolingArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.mode == WindowMode::max) return max<T>(args, launch);
    sum<T>(args, launch);
  });
}

void pooling_grad(const PoolingArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.mode == WindowMode::max) return max_shares<T>(args, launch);
    if (args.mode == WindowMode::mean) return mean_shares<T>(args, launch);
    sum<T>(args, launch);
  });
}

}  // namespace sparsepool
