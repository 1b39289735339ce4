// The work of the rules kernels for a single site, shared by the CPU and CUDA.
#pragma once

#include <type_traits>

#include "interface/rules.h"

namespace sparsepool {

// A row of coordinates: the batch index and kWidth - 1 axes.
template <int kWidth>
struct alignas(kWidth % 2 ? 4 : 4 * kWidth) Site {
  int32_t at[kWidth];

  // Two columns as one number that sorts as they do.
  HOST_DEVICE int64_t digit(int i) const {
    const uint32_t minor = i + 1 < kWidth ? at[i + 1] ^ 0x80000000u : 0;
    return static_cast<int64_t>(uint64_t{static_cast<uint32_t>(at[i])} << 32 | minor);
  }
  HOST_DEVICE bool operator<(const Site& other) const {
    bool less = false;
    for (int i = (kWidth - 1) / 2 * 2; i >= 0; i -= 2) {
      less = (digit(i) < other.digit(i)) | ((digit(i) == other.digit(i)) & less);
    }
    return less;
  }
  HOST_DEVICE bool operator==(const Site& other) const {
    bool same = true;
    for (int i = 0; i < kWidth; ++i) same &= at[i] == other.at[i];
    return same;
  }
};

template <int kWidth>
HOST_DEVICE const Site<kWidth>* as_sites(const int32_t* coords) {
  return reinterpret_cast<const Site<kWidth>*>(coords);
}
template <int kWidth>
HOST_DEVICE Site<kWidth>* as_sites(int32_t* coords) {
  return reinterpret_cast<Site<kWidth>*>(coords);
}

// Calls `body` with 1 + dims as a compile-time constant.
template <typename Body>
void with_width(int dims, Body&& body) {
  if (dims == 1) return body(std::integral_constant<int, 2>{});
  if (dims == 2) return body(std::integral_constant<int, 3>{});
  if (dims == 3) return body(std::integral_constant<int, 4>{});
  return body(std::integral_constant<int, 5>{});
}

// The bounding box in a report of sort_sites.
template <int kWidth>
HOST_DEVICE Box box_in(const int32_t* report) {
  Box box{};
  for (int i = 0; i < kWidth; ++i) {
    box.low.values[i] = report[i];
    box.extent.values[i] = int64_t{report[kWidth + i]} - report[i] + 1;
  }
  return box;
}

inline uint64_t cell_count(const Box& box, int width) {
  uint64_t cells = 1;
  for (int i = 0; i < width; ++i) cells *= box.extent[i];
  return cells;
}

inline int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

template <int kWidth>
HOST_DEVICE bool contains(const Box& box, const Site<kWidth>& site) {
  bool inside = true;
  for (int i = 0; i < kWidth; ++i)
    inside &= site.at[i] >= box.low[i] && site.at[i] < box.low[i] + box.extent[i];
  return inside;
}

template <int kWidth>
HOST_DEVICE uint64_t cell_of(const Box& box, const Site<kWidth>& site) {
  uint64_t cell = 0;
  for (int i = 0; i < kWidth; ++i) cell = cell * box.extent[i] + (site.at[i] - box.low[i]);
  return cell;
}

template <int kWidth>
HOST_DEVICE Site<kWidth> site_of(const Box& box, uint64_t cell) {
  Site<kWidth> site;
  for (int i = kWidth - 1; i >= 0; --i) {
    site.at[i] = static_cast<int32_t>(box.low[i] + cell % box.extent[i]);
    cell /= box.extent[i];
  }
  return site;
}

// The cells that a site meets through the kernel: a coarse site's fine cells, or a fine site's coarse ones.
class Window {
 public:
  Window(const Geometry& geometry, bool from_fine) : from_fine_(from_fine) {
    for (int i = 0; i < geometry.dims; ++i) {
      const int64_t size = geometry.size[i], stride = geometry.stride[i];
      const int64_t padding = geometry.padding[i], dilation = geometry.dilation[i];
      axes_[i] = from_fine ? Axis{1, padding - (size - 1) * dilation, int(stride), int(size)}
                           : Axis{stride, -padding, 1, int(size)};
      axes_[i].whole_step = dilation / axes_[i].divisor;
      axes_[i].part_step = dilation % axes_[i].divisor;
      offsets_ *= size;
    }
  }

  // Calls visit(offset, meets, cell) for every offset, in an order in which the cells ascend. `meets` is
  // false where the stride steps over the site, or the cell is beyond int32.
  template <int kWidth, typename Visit>
  HOST_DEVICE void for_each(const Site<kWidth>& site, Visit&& visit) const {
    Place first[kWidth - 1];
    for (int i = 0; i < kWidth - 1; ++i) first[i] = axes_[i].first(site.at[1 + i]);
    int offset = from_fine_ ? offsets_ - 1 : 0;
    walk<0>(first, site, true, offset, visit);
  }

  HOST_DEVICE bool ends_word(int offset) const {
    return from_fine_ ? offset % 32 == 0 : offset % 32 == 31 || offset == offsets_ - 1;
  }

 private:
  // whole + part / divisor
  struct Place {
    int64_t whole;
    uint32_t part;
  };

  // Cell j along an axis is (coordinate * factor + shift + j * dilation) / divisor, if that is whole.
  struct Axis {
    int64_t factor, shift;
    int divisor, size;
    uint32_t whole_step, part_step;

    HOST_DEVICE Place first(int32_t coordinate) const {
      const int64_t start = coordinate * factor + shift;
      if (divisor <= 2) return {start >> (divisor - 1), static_cast<uint32_t>(start & (divisor - 1))};
      const int64_t whole = start / divisor - (start % divisor < 0);
      return {whole, static_cast<uint32_t>(start - whole * divisor)};
    }
    HOST_DEVICE Place next(Place place) const {
      const bool carry = place.part + part_step >= static_cast<uint32_t>(divisor);
      return {place.whole + whole_step + carry, place.part + part_step - (carry ? divisor : 0)};
    }
  };

  template <int kAxis, int kWidth, typename Visit>
  HOST_DEVICE void walk(const Place* first, Site<kWidth> cell, bool meets, int& offset, Visit& visit) const {
    if constexpr (kAxis == kWidth - 1) {
      visit(offset, meets, cell);
      offset += from_fine_ ? -1 : 1;
    } else {
      Place place = first[kAxis];
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      for (int j = 0; j < axes_[kAxis].size; ++j, place = axes_[kAxis].next(place)) {
        cell.at[1 + kAxis] = static_cast<int32_t>(place.whole);
        walk<kAxis + 1>(first, cell, meets && place.part == 0 && cell.at[1 + kAxis] == place.whole, offset,
                        visit);
      }
    }
  }

  Axis axes_[kMaxDims] = {};
  int offsets_ = 1;
  bool from_fine_;
};

// Looks up ascending cells among sorted sites. Most lie at the last one found or just after it.
template <int kWidth>
class Cursor {
 public:
  HOST_DEVICE Cursor(const Site<kWidth>* sites, uint32_t count) : sites_(sites), count_(count) {}

  // The position of the first site on the cell, or -1.
  HOST_DEVICE int find(const Site<kWidth>& cell) {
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
  HOST_DEVICE void settle(uint32_t low, uint32_t high, const Site<kWidth>& cell) {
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

// Writes the cells that a site reaches, and fills the rest of its `per_site` places with `none`.
template <int kWidth>
HOST_DEVICE void reach_from(const ReachCellsArgs& args, const Window& window, int64_t row, uint64_t none,
                            uint64_t* cells) {
  uint64_t* next = cells + row * args.per_site;
  uint64_t* const end = next + args.per_site;
  window.for_each(as_sites<kWidth>(args.coords)[row], [&](int, bool meets, const Site<kWidth>& cell) {
    if (meets && contains(args.box, cell)) *next++ = cell_of(args.box, cell);
  });
  while (next < end) *next++ = none;
}

// Fills one column of the table and of its masks.
template <int kWidth>
HOST_DEVICE void find_neighbors_of(const FindNeighborsArgs& args, const Window& window, int64_t slot) {
  const bool real = slot < args.slots;
  Cursor<kWidth> cursor(as_sites<kWidth>(args.inputs), static_cast<uint32_t>(args.input_rows));
  uint32_t mask = 0;
  const auto site = real ? as_sites<kWidth>(args.outputs)[slot] : Site<kWidth>{};
  window.for_each(site, [&](int offset, bool meets, const Site<kWidth>& cell) {
    const int position = real && meets ? cursor.find(cell) : -1;
    args.neighbors[offset * args.pitch + slot] =
        position >= 0 && args.order ? args.order[position] : position;
    mask |= uint32_t{position >= 0} << offset % 32;
    if (window.ends_word(offset)) {
      args.masks[offset / 32 * args.pitch + slot] = mask;
      mask = 0;
    }
  });
}

}  // namespace sparsepool
