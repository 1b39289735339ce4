// Filling a table by searching the sorted input sites.
//
// A warp's 32 output sites are neighbours in sorted order, so all that they meet lies in a few slices of the
// inputs, which the warp finds together. Within those, a thread looks for the start of each line of its
// window, and walks along the line from there.
#include "cuda/rules/search.cuh"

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

// The place of the first input in the range that is not before `cell`.
template <int kWidth>
__device__ uint32_t seek(const Site<kWidth>* inputs, Range range, const Site<kWidth>& cell) {
  uint32_t position = range.begin;
  for (uint32_t places = range.end - range.begin + 1; places > 1; places -= places / 2) {
    if (Site<kWidth>(inputs[position + places / 2 - 1]) < cell) position += places / 2;
  }
  return position;
}

// One slot's part of the table. Its offsets come in the window's order.
class Column {
 public:
  __device__ Column(const Found& found, uint32_t slot, uint32_t pitch, int first_offset, int direction)
      : neighbors_(found.neighbors + slot),
        masks_(found.masks),
        slot_(slot),
        pitch_(pitch),
        direction_(direction),
        word_(first_offset >> 5) {}

  __device__ void clear(uint32_t offset) const { neighbors_[uint64_t{offset} * pitch_] = -1; }

  __device__ void set(int offset, int row) {
    neighbors_[uint64_t{uint32_t(offset)} * pitch_] = row;
    move_to(offset >> 5);
    mask_ |= 1u << (offset & 31);
  }

  __device__ void move_to(int word) {
#pragma unroll 1
    for (; word_ != word; word_ += direction_, mask_ = 0) {
      if (masks_) masks_[uint64_t{uint32_t(word_)} * pitch_ + slot_] = mask_;
    }
  }

 private:
  int32_t* neighbors_;
  uint32_t* masks_;
  uint32_t slot_, pitch_, mask_ = 0;
  int direction_, word_;
};

template <int kWidth>
__global__ void fill_table(const __grid_constant__ Search args, const __grid_constant__ Window window,
                           const __grid_constant__ Found found) {
  await_predecessor();
  const Site<kWidth>* inputs = as_sites<kWidth>(args.inputs);
  const int64_t slot = thread_index();
  const Site<kWidth> site = as_sites<kWidth>(args.outputs)[min(slot, args.slots - 1)];
  const Window::Axis &across = window.axis(0), &along = window.axis(kWidth - 2);
  const int64_t first = Site<2>{site.at[0], clamp_to_int32(across.first(site.at[1]).whole)}.digit(0);
  const int64_t last = Site<2>{site.at[0], clamp_to_int32(across.last(site.at[1]).whole)}.digit(0);
  const Range range = slices_between(inputs, args.input_rows, __shfl_sync(kAllLanes, first, 0),
                                     __shfl_sync(kAllLanes, last, 31));

  const int64_t origin = along.origin(site.at[kWidth - 1]);
  const int32_t first_cell = clamp_to_int32(along.divided(origin).whole);
  const int direction = window.direction();
  int line = window.first_offset();
  Column column(found, slot, args.pitch, line, direction);
  window.for_each_line(site, [&](bool meets, Site<kWidth> cell) {
    if (line >= found.offsets) return;
    if (!found.masks) {
      for (int j = 0; j < along.size; ++j) column.clear(line + direction * j);
    }
    cell.at[kWidth - 1] = first_cell;
    int64_t passed = -1;  // A site's later rows are no neighbours.
    for (uint32_t i = meets && slot < args.slots ? seek(inputs, range, cell) : range.end; i < range.end;
         ++i) {
      const Site<kWidth> input = inputs[i];
      const int row = args.order ? args.order[i] : i;
      const int64_t distance = int64_t{input.at[kWidth - 1]} * along.divisor - origin;
      cell.at[kWidth - 1] = input.at[kWidth - 1];
      if (!(input == cell) || distance > along.span) break;
      if (distance <= passed || (along.dilation > 1 && distance % along.dilation)) continue;
      passed = distance;
      const int offset = line + direction * int(along.dilation > 1 ? distance / along.dilation : distance);
      if (offset < found.offsets) column.set(offset, row);
    }
    line += direction * along.size;
  });
  column.move_to(direction > 0 ? ceil_div(found.offsets, 32) : -1);
}

}  // namespace

void search_for_neighbors(const Search& search, const Found& found, const Launch& launch) {
  const Window window(search.geometry, search.geometry.transposed);
  Grid grid = grid_for(search.pitch, 128);
  grid.early = true;
  with_width(search.geometry.dims, [&](auto width) {
    start(fill_table<decltype(width)::value>, grid, launch, search, window, found);
  });
}

void find_neighbors(const FindNeighborsArgs& args, const Launch& launch) {
  search_for_neighbors(args.search, {args.neighbors, nullptr, offsets_of(args.search.geometry)}, launch);
}

}  // namespace sparsepool
