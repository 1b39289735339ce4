// Filling a table by searching the sorted input sites.
//
// A warp's 32 output sites are neighbours in sorted order, so all that they meet lies in a few slices of the
// inputs, which the warp finds together. Within those, a thread looks for the start of each line of its
// window, and walks along the line from there.
#include "common/sites.h"
#include "cuda/launch.cuh"

namespace sparsepool {
namespace {

struct Range {
  uint32_t begin, end;
};

// The inputs whose batch index and first axis lie between two sites', inclusive. Each half of the warp finds
// one end, probing 16 places at a time.
template <int kWidth>
__device__ Range slices_between(const Site<kWidth>* inputs, uint32_t count, int64_t first, int64_t last) {
  const int lane = threadIdx.x % 16, half = threadIdx.x % 32 / 16;
  uint32_t low = 0;
  for (int shift = (bit_length(count) - 1) / 4 * 4; shift >= 0; shift -= 4) {
    const uint64_t probe = low + (uint64_t(lane + 1) << shift) - 1;
    bool before = false;
    if (probe < count) before = half ? inputs[probe].digit(0) <= last : inputs[probe].digit(0) < first;
    low += __popc(__ballot_sync(kAllLanes, before) >> 16 * half & 0xffff) << shift;
  }
  const uint32_t begin = __shfl_sync(kAllLanes, low, 0);
  return {begin, max(begin, __shfl_sync(kAllLanes, low, 16))};
}

// The inputs on one line, from a cell onwards.
template <int kWidth>
class Line {
 public:
  __device__ Line(const Search& args, Range range, const Site<kWidth>& start, bool exists)
      : args_(args), start_(start), position_(range.begin), end_(range.end) {
    if (!exists) return;
    const Site<kWidth>* inputs = as_sites<kWidth>(args.inputs);
    for (uint32_t places = range.end - range.begin + 1; places > 1; places -= places / 2) {
      if (Site<kWidth>(inputs[position_ + places / 2 - 1]) < start) position_ += places / 2;
    }
    read();
  }

  // The first row on the cell, or -1. The cells must ascend.
  __device__ int row_at(int64_t cell) {
    while (cell_ < cell) ++position_, read();
    return cell_ == cell ? row_ : -1;
  }

 private:
  __device__ void read() {
    cell_ = INT64_MAX;
    if (position_ >= end_) return;
    const Site<kWidth> site = as_sites<kWidth>(args_.inputs)[position_];
    row_ = position_;
    if (args_.order) row_ = args_.order[position_];
    bool on_line = true;
    for (int i = 0; i < kWidth - 1; ++i) on_line &= site.at[i] == start_.at[i];
    if (on_line) cell_ = site.at[kWidth - 1];
  }

  const Search& args_;
  const Site<kWidth>& start_;
  uint32_t position_, end_;
  int64_t cell_ = INT64_MAX;
  int row_ = -1;
};

template <int kWidth>
__global__ void fill_table(const __grid_constant__ Search args, const __grid_constant__ Window window,
                           int32_t* neighbors, uint32_t* masks) {
  await_predecessor();
  const int64_t slot = thread_index();
  const Site<kWidth> site = as_sites<kWidth>(args.outputs)[min(slot, args.slots - 1)];
  const Window::Axis &across = window.axis(0), &along = window.axis(kWidth - 2);
  const int64_t first = Site<2>{site.at[0], clamp_to_int32(across.first(site.at[1]).whole)}.digit(0);
  const int64_t last = Site<2>{site.at[0], clamp_to_int32(across.last(site.at[1]).whole)}.digit(0);
  const Range range = slices_between(as_sites<kWidth>(args.inputs), args.input_rows,
                                     __shfl_sync(kAllLanes, first, 0), __shfl_sync(kAllLanes, last, 31));

  const Window::Place start = along.first(site.at[kWidth - 1]);
  int offset = window.first_offset();
  uint32_t mask = 0;
  window.for_each_line(site, [&](bool meets, Site<kWidth> cell) {
    cell.at[kWidth - 1] = clamp_to_int32(start.whole);
    Line<kWidth> line(args, range, cell, meets && slot < args.slots);
    Window::Place place = start;
#pragma unroll 1
    for (int j = 0; j < along.size; ++j, place = along.next(place), offset += window.direction()) {
      const int row = place.part == 0 ? line.row_at(place.whole) : -1;
      neighbors[uint64_t{uint32_t(offset)} * uint32_t(args.pitch) + slot] = row;
      mask |= uint32_t{row >= 0} << (offset & 31);
      if (window.ends_word(offset)) {
        if (masks) masks[offset / 32 * args.pitch + slot] = mask;
        mask = 0;
      }
    }
  });
}

}  // namespace

void find_neighbors(const FindNeighborsArgs& args, const Launch& launch) {
  const Search& search = args.search;
  const Window window(search.geometry, search.geometry.transposed);
  Grid grid = grid_for(search.pitch, 128);
  grid.early = true;
  with_width(search.geometry.dims, [&](auto width) {
    start(fill_table<decltype(width)::value>, grid, launch, search, window, args.neighbors, args.masks);
  });
}

}  // namespace sparsepool
