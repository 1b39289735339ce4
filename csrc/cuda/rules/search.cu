// Filling a table by searching the sorted input sites.
//
// A warp's 32 output sites are neighbours in sorted order, so all that they meet lies in a few slices of the
// inputs, which the warp finds together. Within those, a thread finds each plane of its window, in that the
// start of each line, and walks along the line from there. The count of instructions sets the pace.
#include "cuda/rules/search.cuh"

#include "common/sites.h"
#include "cuda/launch.cuh"

namespace sparsepool {
namespace {

struct Range {
  uint32_t begin, end;

  // The first place for which `before` does not hold. Those for which it does must all come first.
  template <typename Before>
  __device__ uint32_t first_not(Before before) const {
    constexpr uint32_t kUnrolled = 128;
    if (begin == end) return end;
    uint32_t place = begin;
#pragma unroll 1
    for (uint32_t places = end - begin + 1; places > kUnrolled; places -= places / 2) {
      if (before(place + places / 2 - 1)) place += places / 2;
    }
#pragma unroll
    for (uint32_t step = kUnrolled / 2; step > 0; step /= 2) {
      const uint32_t probe = min(place + step - 1, end - 1);
      if (before(probe)) place = probe + 1;
    }
    return place;
  }
};

// The inputs whose batch index and first axis lie between two sites', inclusive. Each half of the warp finds
// one end, probing 16 places at a time.
template <int kWidth>
__device__ Range slices_between(const Site<kWidth>* inputs, uint32_t count, int64_t first, int64_t last) {
  const int lane = threadIdx.x % 16, half = threadIdx.x % 32 / 16;
  uint32_t low = 0;
#pragma unroll 1
  for (int shift = (bit_length(count) - 1) / 4 * 4; shift >= 0; shift -= 4) {
    const uint64_t probe = low + (uint64_t(lane + 1) << shift) - 1;
    bool before = false;
    if (probe < count) before = half ? inputs[probe].digit(0) <= last : inputs[probe].digit(0) < first;
    low += __popc(__ballot_sync(kAllLanes, before) >> 16 * half & 0xffff) << shift;
  }
  const uint32_t begin = __shfl_sync(kAllLanes, low, 0);
  return {begin, max(begin, __shfl_sync(kAllLanes, low, 16))};
}

// The cells that a site meets along one axis. They are evenly spaced.
struct Cells {
  int first_step = 0, count = 0;
  int32_t first = 0;

  Cells() = default;
  __device__ Cells(const Window::Axis& axis, int32_t coordinate) {
    if (axis.divisor == 1 && axis.first(coordinate).is_cell() && axis.last(coordinate).is_cell()) {
      count = axis.size, first = axis.origin(coordinate);
      return;
    }
    Window::Place place = axis.first(coordinate);
#pragma unroll 1
    for (int step = 0; step < axis.size; ++step, place = axis.next(place)) {
      if (place.is_cell() && count++ == 0) first_step = step, first = place.whole;
    }
  }
};

// One slot's part of the table. It is filled in the window's order, in which `index` counts the offsets.
template <bool kMasks>
class SlotWriter {
 public:
  __device__ SlotWriter(const Found& found, const Window& window, uint32_t slot, uint32_t pitch)
      : neighbors_(found.neighbors + slot),
        masks_(found.masks + slot),
        pitch_(pitch),
        first_(window.first_offset()),
        direction_(window.direction()),
        done_(kMasks ? first_ >> 5 : 0) {}

  // Comes before `set` for any index under `end`.
  __device__ void prepare(int end) {
#pragma unroll 1
    for (; !kMasks && done_ < end; ++done_) *down(neighbors_, first_ + direction_ * done_) = -1;
  }

  __device__ void set(int index, int row) {
    const int offset = first_ + direction_ * index;
    *down(neighbors_, offset) = row;
    if (kMasks) move_to(offset >> 5), mask_ |= 1u << (offset & 31);
  }

  __device__ void finish(int offsets) {
    kMasks ? move_to(direction_ > 0 ? ceil_div(offsets, 32) : -1) : prepare(offsets);
  }

 private:
  template <typename T>
  __device__ T* down(T* top, uint32_t rows) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(top) + uint64_t{rows * uint32_t{sizeof(T)}} * pitch_);
  }

  __device__ void move_to(int word) {
#pragma unroll 1
    for (; done_ != word; done_ += direction_, mask_ = 0) *down(masks_, done_) = mask_;
  }

  int32_t* neighbors_;
  uint32_t* masks_;
  uint32_t pitch_, mask_ = 0;
  int first_, direction_;
  int done_;  // the word that `mask_` is for or, without masks, the first index that is not yet cleared
};

// Looks for one site's neighbours. A plane is the cells that differ only in their last two columns.
template <int kWidth, bool kMasks>
struct Searcher {
  static constexpr int kPlane = kWidth - 2;  // so many columns name a plane

  const Search& args;
  const Window& window;
  int offsets;
  SlotWriter<kMasks> column;
  Range rest;  // the inputs after the last plane, which is at first all that the warp needs
  Range plane = rest;
  Cells cells[kWidth - 1] = {};

  // `cell` is settled before kColumn, and has `index` among such beginnings of the window's cells.
  template <int kColumn>
  __device__ void visit(Site<kWidth> cell, int index) {
    if constexpr (kColumn == kPlane) enter_plane(part<0, kPlane>(cell));
    const Window::Axis& axis = window.axis(kColumn - 1);
    const Cells& met = cells[kColumn - 1];
    cell.at[kColumn] = met.first, index *= axis.size;
    if constexpr (kColumn == kWidth - 1) {
      if (index >= offsets) return;
      column.prepare(index + axis.size);
      walk(number_of(cell), index + met.first_step);
    } else {
#pragma unroll 1
      for (int i = 0; i < met.count; ++i) {
        cell.at[kColumn] = met.first + i * axis.cells_apart;
        visit<kColumn + 1>(cell, index + met.first_step + i * axis.steps_apart);
      }
    }
  }

 private:
  template <int kFirst, int kCount>
  __device__ static Site<kCount> part(const Site<kWidth>& site) {
    Site<kCount> columns;
    if constexpr (kWidth % 2 == 0) {
      columns = reinterpret_cast<const Site<kCount>&>(site.at[kFirst]);  // in one load
    } else {
      for (int i = 0; i < kCount; ++i) columns.at[i] = site.at[kFirst + i];
    }
    return columns;
  }
  __device__ static int64_t number_of(const Site<kWidth>& cell) { return part<kPlane, 2>(cell).digit(0); }
  __device__ const Site<kWidth>& input(uint32_t i) const { return as_sites<kWidth>(args.inputs)[i]; }

  // A plane mostly begins where the last one ended, and the last one ends with the range.
  template <typename Plane>
  __device__ void enter_plane(const Plane& wanted) {
    const auto before = [&](uint32_t i) { return part<0, kPlane>(input(i)) < wanted; };
    const auto within = [&](uint32_t i) { return !(wanted < part<0, kPlane>(input(i))); };
    if (rest.begin < rest.end && before(rest.begin)) rest.begin = rest.first_not(before);
    plane = rest;
    if (rest.begin < rest.end && !within(rest.end - 1)) plane.end = rest.first_not(within);
    rest.begin = plane.end;
  }

  // Along the line of the plane whose first cell has this number and this index.
  __device__ void walk(int64_t number, int index) {
    const Window::Axis& axis = window.axis(kWidth - 2);
    const uint32_t length = (cells[kWidth - 2].count - 1) * axis.cells_apart;
    uint32_t nearest = 0;  // A site's later rows are no neighbours, nor are unchecked ones out of order.
    uint32_t i = plane.first_not([&](uint32_t i) { return number_of(input(i)) < number; });
#pragma unroll 1
    for (; i < plane.end; ++i) {
      const uint64_t distance = uint64_t(number_of(input(i))) - number;
      const int row = args.order ? args.order[i] : i;
      if (distance > length) break;
      uint32_t cell = distance;
      if (cell < nearest) continue;
      nearest = cell + 1;
      if (axis.cells_apart > 1) {
        if (cell % axis.cells_apart) continue;
        cell /= axis.cells_apart;
      }
      column.set(index + cell * axis.steps_apart, row);
      if (uint32_t(distance) == length) break;
    }
  }
};

template <int kWidth, bool kMasks>
__global__ void fill_table(const __grid_constant__ Search args, const __grid_constant__ Window window,
                           const __grid_constant__ Found found) {
  await_predecessor();
  const int64_t slot = thread_index(), slots = real_rows(args.slots, args.output_count);
  const Site<kWidth> site = as_sites<kWidth>(args.outputs)[max(min(slot, slots - 1), int64_t{0})];
  const Window::Axis& across = window.axis(0);
  const int64_t first = Site<2>{site.at[0], clamp_to_int32(across.first(site.at[1]).whole)}.digit(0);
  const int64_t last = Site<2>{site.at[0], clamp_to_int32(across.last(site.at[1]).whole)}.digit(0);
  const Range slices =
      slices_between(as_sites<kWidth>(args.inputs), real_rows(args.input_rows, args.input_count),
                     __shfl_sync(kAllLanes, first, 0), __shfl_sync(kAllLanes, last, 31));

  Searcher<kWidth, kMasks> searcher{
      args, window, found.offsets, {found, window, uint32_t(slot), uint32_t(args.pitch)}, slices};
  for (int axis = 0; axis < kWidth - 1; ++axis) searcher.cells[axis] = {window.axis(axis), site.at[1 + axis]};
  if (slot < slots && searcher.cells[kWidth - 2].count > 0) searcher.template visit<1>(site, 0);
  searcher.column.finish(found.offsets);
}

}  // namespace

void search_for_neighbors(const Search& search, const Found& found, const Launch& launch) {
  const Window window(search.geometry, search.geometry.transposed);
  Grid grid = grid_for(search.pitch, 128);
  grid.early = true;
  with_width(search.geometry.dims, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    start(found.masks ? fill_table<kWidth, true> : fill_table<kWidth, false>, grid, launch, search, window,
          found);
  });
}

}  // namespace sparsepool
