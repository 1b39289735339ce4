// Sorting sites, and finding those that a convolution reaches.
#include "common/sites.h"

#include <climits>

#include "cuda/rules/sort.cuh"

namespace sparsepool {
namespace {

// Each column's least and greatest value over a block's threads, in the layout of a report.
template <int kWidth>
class Bounds {
 public:
  __device__ Bounds() {
    for (int i = 0; i < kWidth; ++i) least_[i] = INT_MAX, greatest_[i] = INT_MIN;
  }

  __device__ void include(const int32_t* least, const int32_t* greatest) {
    for (int i = 0; i < kWidth; ++i)
      least_[i] = min(least_[i], least[i]), greatest_[i] = max(greatest_[i], greatest[i]);
  }

  // Afterwards every thread has the block's bounds.
  __device__ void join() {
    __shared__ int32_t of_warps[kCooperativeWarps][2 * kWidth];
    join_lanes();
    if (lane_index() == 0) write(of_warps[warp_index()]);
    __syncthreads();
    include(of_warps[lane_index()], of_warps[lane_index()] + kWidth);
    join_lanes();
    __syncthreads();
  }

  __device__ void write(int32_t* report) const {
    for (int i = 0; i < kWidth; ++i) report[i] = least_[i], report[kWidth + i] = greatest_[i];
  }

 private:
  __device__ void join_lanes() {
    for (int i = 0; i < kWidth; ++i) {
      least_[i] = min_over_warp(least_[i]), greatest_[i] = max_over_warp(greatest_[i]);
    }
  }

  int32_t least_[kWidth], greatest_[kWidth];
};

template <int kWidth>
__global__ void __launch_bounds__(kCooperativeThreads)
    sort(const __grid_constant__ SortSitesArgs args, Sorter sorter, int32_t* of_blocks) {
  const Site<kWidth>* sites = as_sites<kWidth>(args.coords);
  Bounds<kWidth> bounds;
  sorter.for_each([&](uint32_t row) {
    const Site<kWidth> site = sites[row];
    bounds.include(site.at, site.at);
  });
  bounds.join();
  if (threadIdx.x == 0) bounds.write(of_blocks + 2 * kWidth * blockIdx.x);
  sync_grid();
  if (threadIdx.x < gridDim.x)
    bounds.include(of_blocks + 2 * kWidth * threadIdx.x, of_blocks + 2 * kWidth * threadIdx.x + kWidth);
  bounds.join();
  if (thread_index() == 0) bounds.write(args.report), args.report[2 * kWidth] = 0;

  int32_t report[2 * kWidth];
  bounds.write(report);
  const Box box = box_in<kWidth>(report);
  sorter.for_each([&](uint32_t row) {
    sorter.keys[row] = cell_of(box, Site<kWidth>(sites[row])), sorter.values[row] = row;
  });
  sorter.sort(0, bit_length(cell_count(box, kWidth) - 1));

  int repeats = 0;
  sorter.for_each([&](uint32_t i) {
    const int32_t row = sorter.values[i];
    repeats += i > 0 && sorter.keys[i] == sorter.keys[i - 1];
    as_sites<kWidth>(args.sorted)[i] = sites[row];
    args.order[i] = row;
  });
  if (repeats) atomicAdd(args.report + 2 * kWidth, repeats);
}

template <int kWidth>
__global__ void __launch_bounds__(kCooperativeThreads)
    reach(const __grid_constant__ ReachSitesArgs args, const __grid_constant__ Window window, Sorter sorter) {
  const uint64_t none = cell_count(args.box, kWidth);
  for (int64_t row = thread_index(); row < args.rows; row += gridDim.x * kCooperativeThreads) {
    reach_from<kWidth>(args, window, row, none, sorter.keys);
  }
  sync_grid();
  sorter.sort(0, bit_length(none));

  const auto is_new = [&](uint32_t i) {
    return sorter.keys[i] != none && (i == 0 || sorter.keys[i] != sorter.keys[i - 1]);
  };
  int count = 0;
  sorter.for_each([&](uint32_t i) { count += is_new(i); });
  int64_t next = sum_before_warp(sum_over_warp(count), sorter.totals);
  const WarpRun own = sorter.run();
  for (uint32_t first = own.begin; first < own.end; first += 32) {
    const uint32_t i = first + lane_index();
    const bool kept = i < own.end && is_new(i);
    const uint32_t lanes = __ballot_sync(kAllLanes, kept);
    if (const int64_t place = next + count_before_lane(lanes); kept && place < args.capacity)
      as_sites<kWidth>(args.reached)[place] = site_of<kWidth>(args.box, sorter.keys[i]);
    next += __popc(lanes);
  }
  if (thread_index() == gridDim.x * kCooperativeThreads - 1) *args.count = next;
}

}  // namespace

void sort_sites(const SortSitesArgs& args, const Launch& launch) {
  const Sorter sorter(args.rows, true, launch);
  int32_t* of_blocks = launch.scratch<int32_t>(2 * kMaxWidth * sorter.grid.blocks.x);
  with_width(args.dims, [&](auto width) {
    start(sort<decltype(width)::value>, sorter.grid, launch, args, sorter, of_blocks);
  });
}

void reach_sites(const ReachSitesArgs& args, const Launch& launch) {
  const Sorter sorter(args.rows * args.per_site, false, launch);
  const Window window(args.geometry, !args.geometry.transposed);
  with_width(args.geometry.dims, [&](auto width) {
    start(reach<decltype(width)::value>, sorter.grid, launch, args, window, sorter);
  });
}

}  // namespace sparsepool
