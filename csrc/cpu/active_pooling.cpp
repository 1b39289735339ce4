#include "common/active_pooling.h"

#include <utility>
#include <vector>

#include "cpu/numeric.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int64_t kGrain = 1 << 16;  // values that a thread takes at once

template <typename Reducer>
Reducer* partial(const ActivePoolingArgs& args, const Level& level, int64_t item) {
  return static_cast<Reducer*>(args.partials) + (level.first + item) * args.channels;
}

template <typename T, typename Reducer>
void add(const ActivePoolingArgs& args, const Level& level, const Run& run, Reducer* __restrict total) {
  const int channels = args.channels;
  for (int i = 0; i < run.count; ++i) {
    if (level.span == 1) {
      const int32_t row = args.groups.order[run[i]];
      const T* values = static_cast<const T*>(args.features) + int64_t{row} * channels;
      for (int c = 0; c < channels; ++c) total[c].join(Reducer::of(values[c], row));
    } else {
      const Reducer* values = partial<Reducer>(args, level, run[i]);
      for (int c = 0; c < channels; ++c) total[c].join(values[c]);
    }
  }
}

template <typename T, typename Reducer>
void pool(const ActivePoolingArgs& args, const Launch& launch) {
  const Groups& groups = args.groups;
  const int64_t channels = args.channels;
  for (Level below(groups); below.items >= kPoolingPiece; below = below.above()) {
    const Level level = below.above();
    parallel_for(level.items, ceil_div(kGrain, channels * kPoolingPiece), launch,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t item = begin; item < end; ++item) {
                     if (!level.is_in_one_group(groups, item)) continue;
                     Reducer* total = partial<Reducer>(args, level, item);
                     std::fill_n(total, channels, Reducer::empty());
                     add<T>(args, below, piece_below(item), total);
                   }
                 });
  }
  const int64_t usual_rows = std::min<int64_t>(1 + groups.entries / groups.count, kPoolingPiece);
  parallel_for(
      groups.count, ceil_div(kGrain, channels * usual_rows), launch, [&](int64_t begin, int64_t end) {
        std::vector<Reducer> total;
        for (int64_t group = begin; group < end; ++group) {
          total.assign(channels, Reducer::empty());
          cover_group(groups, group,
                      [&](const Level& level, const Run& run) { add<T>(args, level, run, total.data()); });
          const int rows = size_of_group(groups, group);
          const int64_t at = group * channels;
          for (int64_t c = 0; c < channels; ++c)
            static_cast<T*>(args.out)[at + c] = total[c].finish(args, rows, at + c);
        }
      });
}

template <typename T>
void spread_row(const SpreadGroupsArgs& args, int32_t row) {
  const int64_t channels = args.channels;
  const int32_t owner = args.groups.owners[row];
  T* out = static_cast<T*>(args.out) + row * channels;
  if (!is_group(args.groups, owner)) {
    std::fill_n(out, channels, T(0.f));
    return;
  }
  const T* pooled = static_cast<const T*>(args.pooled) + owner * channels;
  if (args.mode == PoolingMode::sum) {
    std::copy_n(pooled, channels, out);
  } else if (args.mode == PoolingMode::mean) {
    const float scale = 1.f / size_of_group(args.groups, owner);
    for (int64_t c = 0; c < channels; ++c) out[c] = pooled[c] * scale;
  } else {
    const int32_t* winners = args.winners + owner * channels;
    for (int64_t c = 0; c < channels; ++c) {
      const float value = pooled[c];
      out[c] = winners[c] == row ? value : 0.f;
    }
  }
}

}  // namespace

void active_pooling(const ActivePoolingArgs& args, const Launch& launch) {
  if (args.channels == 0 || args.groups.count == 0) return;
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    args.mode == PoolingMode::max ? pool<T, Max>(args, launch) : pool<T, Sum>(args, launch);
  });
}

void spread_groups(const SpreadGroupsArgs& args, const Launch& launch) {
  if (args.channels == 0) return;
  with_type(args.dtype, [&](auto zero) {
    parallel_for(args.rows, ceil_div(kGrain, args.channels), launch, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) spread_row<decltype(zero)>(args, row);
    });
  });
}

void read_pooling_table(const ReadPoolingTableArgs& args, const Launch&) {
  const auto claim = [](int32_t& owner, int32_t claimant) { return std::exchange(owner, claimant); };
  for (int64_t sample = 0; sample < args.samples; ++sample) {
    const int64_t count = std::min<int64_t>(args.table[sample * (1 + args.max_active)], args.max_active);
    // A count is checked even with no row after it.
    for (int64_t slot = 0; slot < std::max<int64_t>(count, 1); ++slot)
      read_table_slot(args, sample, slot, claim);
  }
}

}  // namespace sparsepool
