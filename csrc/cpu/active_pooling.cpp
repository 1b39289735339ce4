#include "common/active_pooling.h"

#include <utility>
#include <vector>

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace sparsepool {
namespace {

constexpr int64_t kGrain = 1 << 16;  // values that a thread takes at once
constexpr int64_t kLookAhead = 16;   // entries; a voxel's points may lie anywhere

template <typename T>
void add_row(const T* values, int32_t, int channels, Sum* total) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes)
    store(&total[c].value, load(&total[c].value) + load(values + c));
  for (; c < channels; ++c) total[c].value += values[c];
}

template <typename T>
void add_row(const T* values, int32_t row, int channels, Max* __restrict total) {
  for (int c = 0; c < channels; ++c) total[c].join(Max::of(values[c], row));
}

template <typename T, typename Reducer>
void add(const Tree<Reducer>& args, const Level& level, const Run& run, Reducer* __restrict total) {
  const int channels = args.channels;
  for (int i = 0; i < run.count; ++i) {
    if (level.span == 1) {
      const int32_t row = args.groups.order[run[i]];
      const int64_t later = args.groups.order[std::min(run[i] + kLookAhead, args.groups.entries - 1)];
      __builtin_prefetch(static_cast<const T*>(args.features) + later * channels);
      add_row(static_cast<const T*>(args.features) + int64_t{row} * channels, row, channels, total);
    } else {
      const Reducer* values = args.partial(level, run[i]);
      for (int c = 0; c < channels; ++c) total[c].join(values[c]);
    }
  }
}

template <typename T, typename Reducer>
void pool_pieces(const Tree<Reducer>& args, const Level& below, const Launch& launch) {
  const Level level = below.above();
  const int64_t grain = ceil_div(kGrain / kPoolingPiece, args.channels);
  parallel_for(level.items, grain, launch, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      if (!level.is_in_one_group(args.groups, item)) continue;
      Reducer* total = args.partial(level, item);
      std::fill_n(total, args.channels, Reducer::empty());
      add<T>(args, below, piece_below(item), total);
    }
  });
}

template <typename T, typename Reducer>
void pool(const Tree<Reducer>& args, const Launch& launch) {
  const Groups& groups = args.groups;
  const int64_t channels = args.channels;
  for (Level below(groups); below.items >= kPoolingPiece; below = below.above()) {
    pool_pieces<T, Reducer>(args, below, launch);
  }
  const int64_t usual_rows = std::min<int64_t>(1 + groups.entries / groups.count, kPoolingPiece);
  const int64_t grain = ceil_div(kGrain, channels * usual_rows);
  parallel_for(groups.count, grain, launch, [&](int64_t begin, int64_t end) {
    std::vector<Reducer> total;
    std::vector<float> results(channels);
    const auto add_run = [&](const Level& level, const Run& run) { add<T>(args, level, run, total.data()); };
    for (int64_t group = begin; group < end; ++group) {
      total.assign(channels, Reducer::empty());
      cover_group(groups, group, add_run);
      const int rows = size_of_group(groups, group);
      const int64_t at = group * channels;
      for (int64_t c = 0; c < channels; ++c) results[c] = total[c].finish(args, rows, at + c);
      T* out = static_cast<T*>(args.out) + at;
      int64_t c = 0;
      for (; c + kLanes <= channels; c += kLanes) store(out + c, load(&results[c]));
      for (; c < channels; ++c) out[c] = results[c];
    }
  });
}

template <typename T>
void spread_rows(const SpreadGroupsArgs& args, int32_t begin, int32_t end) {
  const int64_t channels = args.channels;
  const int32_t* owners = args.groups.owners;
  for (int32_t row = begin; row < end; ++row) {
    T* out = static_cast<T*>(args.out) + row * channels;
    if (!is_group(args.groups, owners[row])) {
      std::fill_n(out, channels, T(0.f));
      continue;
    }
    const T* pooled = static_cast<const T*>(args.pooled) + owners[row] * channels;
    if (args.mode == PoolingMode::sum) {
      std::copy_n(pooled, channels, out);
    } else if (args.mode == PoolingMode::max) {
      const int32_t* winners = args.winners + owners[row] * channels;
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
      for (int64_t c = 0; c < channels; ++c) {
        const Bits bits = bit_cast<Bits>(pooled[c]);
        out[c] = bit_cast<T>(winners[c] == row ? bits : Bits{0});
      }
    } else if (row > begin && owners[row] == owners[row - 1]) {
      std::copy_n(out - channels, channels, out);
    } else {
      const float scale = 1.f / size_of_group(args.groups, owners[row]);
      for_each_vector(channels,
                      [=](int c, int lanes) { store(out + c, scale * load(pooled + c, lanes), lanes); });
    }
  }
}

}  // namespace

void active_pooling(const ActivePoolingArgs& args, const Launch& launch) {
  if (args.channels == 0 || args.groups.count == 0) return;
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    args.mode == PoolingMode::max ? pool<T>(Tree<Max>(args, launch), launch)
                                  : pool<T>(Tree<Sum>(args, launch), launch);
  });
}

void spread_groups(const SpreadGroupsArgs& args, const Launch& launch) {
  if (args.channels == 0) return;
  with_type(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    prefer_huge_pages(static_cast<T*>(args.out), args.rows * args.channels);
    parallel_for(args.rows, ceil_div(kGrain, args.channels), launch,
                 [&](int64_t begin, int64_t end) { spread_rows<T>(args, begin, end); });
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
