// The work of the rules kernels for a single site, shared by the CPU and CUDA.
#pragma once

#include <numeric>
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

HOST_DEVICE uint64_t cell_count(const Box& box, int width) {
  uint64_t cells = 1;
  for (int i = 0; i < width; ++i) cells *= box.extent[i];
  return cells;
}

HOST_DEVICE int bit_length(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(value);
#else
  return value ? 64 - __builtin_clzll(value) : 0;
#endif
}

HOST_DEVICE int32_t clamp_to_int32(int64_t value) {
  return value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : value;
}

inline int offsets_of(const Geometry& geometry) {
  int offsets = 1;
  for (int i = 0; i < geometry.dims; ++i) offsets *= geometry.size[i];
  return offsets;
}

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
  // whole + part / divisor
  struct Place {
    int64_t whole;
    uint32_t part;

    HOST_DEVICE bool is_cell() const { return part == 0 && whole == static_cast<int32_t>(whole); }
  };

  // Cell j along an axis is (coordinate * factor + shift + j * dilation) / divisor, if that is whole.
  struct Axis {
    int64_t factor, shift, span;
    int divisor, dilation, size;
    uint32_t whole_step, part_step;
    uint32_t steps_apart, cells_apart;  // from one whole cell to the next

    HOST_DEVICE int64_t origin(int32_t coordinate) const { return coordinate * factor + shift; }
    HOST_DEVICE Place first(int32_t coordinate) const { return divided(origin(coordinate)); }
    HOST_DEVICE Place last(int32_t coordinate) const { return divided(origin(coordinate) + span); }
    HOST_DEVICE Place next(Place place) const {
      const bool carry = place.part + part_step >= static_cast<uint32_t>(divisor);
      return {place.whole + (whole_step + carry), place.part + part_step - (carry ? divisor : 0)};
    }

    HOST_DEVICE Place divided(int64_t value) const {
      if (divisor <= 2) return {value >> (divisor - 1), static_cast<uint32_t>(value & (divisor - 1))};
      const int64_t whole = value / divisor - (value % divisor < 0);
      return {whole, static_cast<uint32_t>(value - whole * divisor)};
    }
  };

  Window(const Geometry& geometry, bool from_fine) : offsets_(offsets_of(geometry)), from_fine_(from_fine) {
    for (int i = 0; i < geometry.dims; ++i) {
      const int64_t size = geometry.size[i], stride = geometry.stride[i];
      const int64_t padding = geometry.padding[i], dilation = geometry.dilation[i],
                    span = (size - 1) * dilation;
      Axis& axis = axes_[i] = from_fine ? Axis{1, padding - span, span, int(stride), int(dilation), int(size)}
                                        : Axis{stride, -padding, span, 1, int(dilation), int(size)};
      const int common = std::gcd(axis.dilation, axis.divisor);
      axis.whole_step = dilation / axis.divisor, axis.part_step = dilation % axis.divisor;
      axis.steps_apart = axis.divisor / common, axis.cells_apart = dilation / common;
    }
  }

  HOST_DEVICE const Axis& axis(int i) const { return axes_[i]; }

  // The cells are visited in ascending order. From a fine site, that is the reverse order of the offsets.
  HOST_DEVICE int first_offset() const { return from_fine_ ? offsets_ - 1 : 0; }
  HOST_DEVICE int direction() const { return from_fine_ ? -1 : 1; }

  // Calls visit(offset, meets, cell) for every offset. `meets` is false where the stride steps over the site,
  // or the cell is beyond int32.
  template <int kWidth, typename Visit>
  HOST_DEVICE void for_each(const Site<kWidth>& site, Visit&& visit) const {
    Place first[kWidth - 1];
    for (int i = 0; i < kWidth - 1; ++i) first[i] = axes_[i].first(site.at[1 + i]);
    int offset = first_offset();
    walk<0>(first, site, true, [&](bool meets, const Site<kWidth>& cell) {
      visit(offset, meets, cell);
      offset += direction();
    });
  }

 private:
  template <int kAxis, int kWidth, typename Visit>
  HOST_DEVICE void walk(const Place* first, Site<kWidth> cell, bool meets, const Visit& visit) const {
    if constexpr (kAxis == kWidth - 1) {
      visit(meets, cell);
    } else {
      Place place = first[kAxis];
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      for (int j = 0; j < axes_[kAxis].size; ++j, place = axes_[kAxis].next(place)) {
        cell.at[1 + kAxis] = static_cast<int32_t>(place.whole);
        walk<kAxis + 1>(first, cell, meets && place.is_cell(), visit);
      }
    }
  }

  Axis axes_[kMaxDims] = {};
  int offsets_;
  bool from_fine_;
};

// Writes the cells that a site reaches, and fills the rest of its `per_site` places with `none`.
template <int kWidth>
HOST_DEVICE void reach_from(const ReachSitesArgs& args, const Window& window, int64_t row, uint64_t none,
                            uint64_t* cells) {
  uint64_t* next = cells + row * args.per_site;
  uint64_t* const end = next + args.per_site;
  if (row < real_rows(args.rows, args.input_count)) {
    window.for_each(as_sites<kWidth>(args.coords)[row], [&](int, bool meets, const Site<kWidth>& cell) {
      if (meets && contains(args.box, cell)) *next++ = cell_of(args.box, cell);
    });
  }
  while (next < end) *next++ = none;
}

}  // namespace sparsepool
