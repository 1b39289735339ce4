// Sorting sites, and finding those that a convolution reaches.
#include <climits>

#include "common/sites.h"
#include "cuda/rules/scratch.cuh"

namespace sparsepool {
namespace {

__global__ void clear_report(int32_t* report, int width) {
  const int i = threadIdx.x;
  report[i] = i < width ? INT_MAX : i < 2 * width ? INT_MIN : 0;
}

template <int kWidth>
__global__ void measure(SortSitesArgs args) {
  int32_t least[kWidth], greatest[kWidth];
  for (int i = 0; i < kWidth; ++i) least[i] = INT_MAX, greatest[i] = INT_MIN;
#pragma unroll 4
  for (int64_t row = thread_index(); row < args.rows; row += gridDim.x * blockDim.x) {
    const Site<kWidth> site = as_sites<kWidth>(args.coords)[row];
    for (int i = 0; i < kWidth; ++i)
      least[i] = min(least[i], site.at[i]), greatest[i] = max(greatest[i], site.at[i]);
  }
  for (int i = 0; i < kWidth; ++i) {
    const int32_t low = __reduce_min_sync(kAllLanes, least[i]),
                  high = __reduce_max_sync(kAllLanes, greatest[i]);
    if (threadIdx.x % 32 == 0) atomicMin(args.report + i, low), atomicMax(args.report + kWidth + i, high);
  }
}

template <int kWidth>
__global__ void number_cells(SortSitesArgs args, uint64_t* cells, int32_t* rows) {
  const int64_t row = thread_index();
  if (row >= args.rows) return;
  cells[row] = cell_of(box_in<kWidth>(args.report), as_sites<kWidth>(args.coords)[row]);
  rows[row] = row;
}

template <int kWidth>
__global__ void gather_sorted(SortSitesArgs args, const uint64_t* cells, const int32_t* rows) {
  const int64_t i = thread_index();
  if (i >= args.rows) return;
  const int32_t row = args.order[i] = rows[i];
  as_sites<kWidth>(args.sorted)[i] = as_sites<kWidth>(args.coords)[row];
  if (i > 0 && cells[i] == cells[i - 1]) atomicAdd(args.report + 2 * kWidth, 1);
}

template <int kWidth>
__global__ void reach(ReachCellsArgs args, Window window, uint64_t none, uint64_t* cells) {
  if (thread_index() < args.rows) reach_from<kWidth>(args, window, thread_index(), none, cells);
}

template <int kWidth>
__global__ void decode(CellsToSitesArgs args) {
  const int64_t row = thread_index();
  if (row < args.rows) as_sites<kWidth>(args.coords)[row] = site_of<kWidth>(args.box, args.cells[1 + row]);
}

}  // namespace

void sort_sites(const SortSitesArgs& args, const Launch& launch) {
  Scratch scratch(args.workspace, args.rows, launch);
  start(clear_report, {1, dim3(2 * (1 + args.dims) + 1)}, launch, args.report, 1 + args.dims);
  with_width(args.dims, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    // Few threads, since their atomics all meet on the same words.
    const int64_t measurers = std::min<int64_t>(ceil_div(args.rows, 8), 256 * gpu_of(launch).multiprocessors);
    start(measure<kWidth>, grid_for(measurers), launch, args);
    start(number_cells<kWidth>, grid_for(args.rows), launch, args, scratch.keys, scratch.values);
    scratch.sort_pairs(std::max(args.key_bits, 1));
    start(gather_sorted<kWidth>, grid_for(args.rows), launch, args, scratch.keys, scratch.values);
  });
}

void reach_cells(const ReachCellsArgs& args, const Launch& launch) {
  Scratch scratch(args.workspace, args.rows * args.per_site, launch);
  const Window window(args.geometry, !args.geometry.transposed);
  const uint64_t none = cell_count(args.box, 1 + args.geometry.dims);
  with_width(args.geometry.dims, [&](auto width) {
    start(reach<decltype(width)::value>, grid_for(args.rows), launch, args, window, none, scratch.keys);
  });
  scratch.sort_keys(bit_length(none));
  scratch.copy_distinct(none, args.cells + 1, args.cells);
}

void cells_to_sites(const CellsToSitesArgs& args, const Launch& launch) {
  with_width(args.dims,
             [&](auto width) { start(decode<decltype(width)::value>, grid_for(args.rows), launch, args); });
}

}  // namespace sparsepool
