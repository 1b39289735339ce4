#include "interface/rules.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "common/sites.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int64_t kSitesPerTask = 2048;

// A stable sort by the low `bits` of key(item), least digit first.
template <typename Item, typename Key>
void radix_sort(std::vector<Item>& items, int bits, Key key) {
  constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  std::vector<Item> moved(items.size());
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    std::vector<size_t> next(kDigits + 1);
    for (const Item& item : items) ++next[1 + (key(item) >> shift) % kDigits];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (const Item& item : items) moved[next[(key(item) >> shift) % kDigits]++] = item;
    items.swap(moved);
  }
}

template <int kWidth>
void sort_sites_of_width(const SortSitesArgs& args) {
  const Site<kWidth>* sites = as_sites<kWidth>(args.coords);
  for (int i = 0; i < kWidth; ++i) {
    const auto by_column = [i](const auto& a, const auto& b) { return a.at[i] < b.at[i]; };
    const auto [least, greatest] = std::minmax_element(sites, sites + args.rows, by_column);
    args.report[i] = least->at[i];
    args.report[kWidth + i] = greatest->at[i];
  }
  const Box box = box_in<kWidth>(args.report);

  std::vector<std::pair<uint64_t, int32_t>> cells(args.rows);
  for (int32_t row = 0; row < args.rows; ++row) cells[row] = {cell_of(box, sites[row]), row};
  radix_sort(cells, bit_length(cell_count(box, kWidth) - 1), [](const auto& cell) { return cell.first; });

  int32_t repeats = 0;
  for (int64_t i = 0; i < args.rows; ++i) {
    args.order[i] = cells[i].second;
    as_sites<kWidth>(args.sorted)[i] = sites[cells[i].second];
    repeats += i > 0 && cells[i].first == cells[i - 1].first;
  }
  args.report[2 * kWidth] = repeats;
}

// Looks up ascending cells among sorted sites. Most lie at the last one found or just after it.
template <int kWidth>
class Cursor {
 public:
  Cursor(const Site<kWidth>* sites, uint32_t count) : sites_(sites), count_(count) {}

  // The position of the first site on the cell, or -1.
  int find(const Site<kWidth>& cell) {
    if (!started_) {
      started_ = true;
      settle(0, count_, cell);
    } else if (position_ < count_ && here_ < cell) {
      // Gallop: double the stride until it overshoots.
      uint32_t low = position_ + 1, stride = 1;
      for (; stride <= count_ - low && sites_[low + stride - 1] < cell; stride *= 2) low += stride;
      settle(low, stride <= count_ - low ? low + stride - 1 : count_, cell);
    }
    return position_ < count_ && here_ == cell ? static_cast<int>(position_) : -1;
  }

 private:
  void settle(uint32_t low, uint32_t high, const Site<kWidth>& cell) {
    while (low < high) {
      const uint32_t middle = (low + high) / 2;
      const bool before = sites_[middle] < cell;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    position_ = low;
    if (low < count_) here_ = sites_[low];
  }

  const Site<kWidth>* sites_;
  uint32_t count_;
  uint32_t position_ = 0;
  Site<kWidth> here_{};
  bool started_ = false;
};

template <int kWidth>
void find_cells(const Search& args, int32_t* neighbors, const Window& window, int64_t slot) {
  const bool real = slot < args.slots;
  Cursor<kWidth> cursor(as_sites<kWidth>(args.inputs), static_cast<uint32_t>(args.input_rows));
  const auto site = real ? as_sites<kWidth>(args.outputs)[slot] : Site<kWidth>{};
  window.for_each(site, [&](int offset, bool meets, const Site<kWidth>& cell) {
    const int position = real && meets ? cursor.find(cell) : -1;
    neighbors[offset * args.pitch + slot] = position >= 0 && args.order ? args.order[position] : position;
  });
}

// Whether a site's offsets along the last axis meet adjacent cells, which are adjacent in sorted order too.
bool has_runs(const Geometry& geometry) {
  return !geometry.transposed && geometry.dilation[geometry.dims - 1] == 1;
}

// Fills the table's columns from `begin` to `end`. As the output sites ascend, so does each of their runs, so
// a position for each run moves through the inputs once, where a search for every cell would start afresh.
template <int kWidth>
void find_runs(const Search& args, int32_t* neighbors, int64_t begin, int64_t end) {
  constexpr int kLast = kWidth - 2;  // among the axes
  Geometry others = args.geometry;
  const int length = std::exchange(others.size.values[kLast], 1);
  const int64_t stride = std::exchange(others.stride.values[kLast], 1);
  const int64_t padding = std::exchange(others.padding.values[kLast], 0);
  const Window runs(others, false);
  const int count = offsets_of(others);

  for (int offset = 0; offset < count * length; ++offset) {
    std::fill_n(neighbors + offset * args.pitch + begin, end - begin, -1);
  }
  const Site<kWidth>* const inputs = as_sites<kWidth>(args.inputs);
  const Site<kWidth>* const inputs_end = inputs + args.input_rows;
  std::vector<const Site<kWidth>*> positions(count);
  for (int64_t slot = begin; slot < std::min(end, args.slots); ++slot) {
    const Site<kWidth> site = as_sites<kWidth>(args.outputs)[slot];
    const int64_t start = site.at[1 + kLast] * stride - padding;
    runs.for_each(site, [&](int run, bool meets, Site<kWidth> cell) {
      if (!meets) return;
      cell.at[1 + kLast] = clamp_to_int32(start);
      const Site<kWidth>* input =
          positions[run] ? positions[run] : std::lower_bound(inputs, inputs_end, cell);
      while (input < inputs_end && *input < cell) ++input;
      positions[run] = input;
      for (int next = 0; next < length && input < inputs_end; ++input) {
        const uint64_t step = input->at[1 + kLast] - start;
        cell.at[1 + kLast] = input->at[1 + kLast];
        if (!((*input == cell) & (step < static_cast<uint64_t>(length)))) break;
        if (static_cast<int>(step) < next) continue;  // A later row of a repeated site.
        next = step + 1;
        const int offset = run * length + step;
        neighbors[offset * args.pitch + slot] = args.order ? args.order[input - inputs] : input - inputs;
      }
    });
  }
}

void find_neighbors(const Search& search, int32_t* neighbors, const Launch& launch) {
  const Window window(search.geometry, search.geometry.transposed);
  with_width(search.geometry.dims, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    parallel_for(search.pitch, kSitesPerTask, launch, [&](int64_t begin, int64_t end) {
      if (has_runs(search.geometry)) return find_runs<kWidth>(search, neighbors, begin, end);
      for (int64_t slot = begin; slot < end; ++slot) find_cells<kWidth>(search, neighbors, window, slot);
    });
  });
}

void list_pairs(const Search& search, const int32_t* table, const PairLists& pairs) {
  int64_t count = pairs.starts[0] = 0;
  for (int offset = 0; offset < pairs.offsets; ++offset) {
    const int32_t* neighbors = table + offset * search.pitch;
    for (int32_t slot = 0; slot < search.slots && count < pairs.capacity; ++slot) {
      // Always write, and keep it only if it is a pair: a branch here would be a coin toss.
      pairs.inputs[count] = neighbors[slot];
      pairs.outputs[count] = search.output_rows ? search.output_rows[slot] : slot;
      count += neighbors[slot] >= 0;
    }
    pairs.starts[offset + 1] = count;
  }
}

}  // namespace

void sort_sites(const SortSitesArgs& args, const Launch&) {
  with_width(args.dims, [&](auto width) { sort_sites_of_width<width>(args); });
}

void reach_sites(const ReachSitesArgs& args, const Launch& launch) {
  const Window window(args.geometry, !args.geometry.transposed);
  const uint64_t none = cell_count(args.box, 1 + args.geometry.dims);
  std::vector<uint64_t> cells(args.rows * args.per_site);
  with_width(args.geometry.dims, [&](auto width) {
    parallel_for(args.rows, kSitesPerTask, launch, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        reach_from<decltype(width)::value>(args, window, row, none, cells.data());
      }
    });
  });
  cells.erase(std::remove(cells.begin(), cells.end(), none), cells.end());
  radix_sort(cells, bit_length(none), [](uint64_t cell) { return cell; });
  *args.count = std::unique(cells.begin(), cells.end()) - cells.begin();
  with_width(args.geometry.dims, [&](auto width) {
    for (int32_t row = 0; row < real_rows(args.capacity, args.count); ++row)
      as_sites<width>(args.reached)[row] = site_of<width>(args.box, cells[row]);
  });
}

void build_table(const BuildTableArgs& args, const Launch& launch) {
  Search search = args.search;
  search.slots = real_rows(search.slots, search.output_count);
  search.input_rows = real_rows(search.input_rows, search.input_count);
  const int64_t entries = offsets_of(search.geometry) * search.pitch;
  const std::unique_ptr<int32_t[]> own(args.neighbors ? nullptr : new int32_t[entries]);
  int32_t* const neighbors = args.neighbors ? args.neighbors : own.get();
  find_neighbors(search, neighbors, launch);
  if (args.pairs.starts) list_pairs(search, neighbors, args.pairs);
}

}  // namespace sparsepool
