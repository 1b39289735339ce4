// The two forms of a table that the convolution kernels read: tiles and pair lists.
#include "common/sites.h"
#include "cuda/rules/search.cuh"
#include "cuda/rules/sort.cuh"

namespace sparsepool {
namespace {

// A table in sorted order and its masks, for the length of a call.
struct Plain {
  const int32_t* neighbors;
  const uint32_t* masks;
  const int32_t* rows;
  int64_t slots, pitch;
  int offsets;

  static Plain search(const Search& search, int offsets, const Launch& launch) {
    const int in_lines = round_up(offsets, search.geometry.size[search.geometry.dims - 1]);
    int32_t* neighbors = launch.scratch<int32_t>((in_lines + ceil_div(in_lines, 32)) * search.pitch);
    uint32_t* masks = reinterpret_cast<uint32_t*>(neighbors + in_lines * search.pitch);
    search_for_neighbors(search, {neighbors, masks, in_lines}, launch);
    return {neighbors, masks, search.output_rows, search.slots, search.pitch, offsets};
  }

  __device__ uint32_t mask(int word, int64_t slot) const { return masks[word * pitch + slot]; }
};

constexpr int kBand = kTablePadding;  // slots

// For a warp: how many offsets the tiles of a band use, as far as their keys tell.
__device__ int work_of(const uint64_t* band, int key_bits) {
  int work = 0;
#pragma unroll
  for (int tile = 0; tile < kBand; tile += kTileSlots) {
    uint32_t mask = 0;
    for (int i = 0; i < kTileSlots; i += 32) {
      const uint32_t parities = band[tile + i + lane_index()] >> 32 & ((1u << key_bits) - 1);
      mask |= parities ^ parities >> 1;
    }
    work += __popc(or_over_warp(mask));
  }
  return work;
}

// Writes the sorted slots with each chunk's bands in the order of their work, so that a convolution can share
// them out evenly without looking at them. A last band that is not full stays last.
__device__ void write_bands(const TileOrder& args, uint32_t slots, const Sorter& sorter) {
  const uint32_t bands = slots / kBand, per_chunk = (1 << args.chunk_bits) / kBand;
  const uint32_t warp = thread_index() / 32, warps = gridDim.x * kCooperativeWarps;
  int32_t* const works = sorter.spare();
  for (uint32_t band = warp; band < bands; band += warps) {
    const int work = work_of(sorter.keys + band * kBand, args.key_bits);
    if (lane_index() == 0) works[band] = work;
  }
  sync_grid();
  for (uint32_t band = warp; band <= bands; band += warps) {
    uint32_t place = band;
    if (band < bands) {
      const uint32_t first = band / per_chunk * per_chunk, end = min(first + per_chunk, bands);
      int earlier = 0;
#pragma unroll 8
      for (uint32_t other = first + lane_index(); other < end; other += 32) {
        earlier += works[other] < works[band] + (other < band);
      }
      place = first + sum_over_warp(earlier);
    }
    uint32_t sources[kBand / 32];
    const uint32_t from = band * kBand + lane_index(), to = place * kBand + lane_index();
#pragma unroll
    for (int i = 0; i < kBand; i += 32) sources[i / 32] = from + i < slots ? sorter.keys[from + i] : 0;
#pragma unroll
    for (int i = 0; i < kBand; i += 32) {
      if (from + i < slots) args.rows[to + i] = sources[i / 32];
    }
  }
}

// In Gray order, consecutive masks differ by one offset. In plain order a carry changes many.
__global__ void __launch_bounds__(kCooperativeThreads)
    sort_by_masks(const __grid_constant__ TileOrder args, Plain plain, Sorter sorter) {
  sorter.for_each([&](uint32_t slot) {
    uint32_t key = slot >> args.chunk_bits, parity = 0, word = 0, mask = plain.mask(0, slot);
    for (int i = 0; i < args.key_bits; ++i) {
      const uint32_t offset = args.key_offsets[i];
      if (offset / 32 != word) mask = plain.mask(word = offset / 32, slot);
      parity ^= mask >> offset % 32 & 1;
      key = key << 1 | parity;
    }
    sorter.keys[slot] = uint64_t{key} << 32 | slot;
  });
  // With more chunks than the key has room for, some far apart share a number. That costs only locality.
  sorter.sort(32, min(32, args.key_bits + bit_length((plain.slots - 1) >> args.chunk_bits)));
  write_bands(args, plain.slots, sorter);
}

constexpr int kTileWarps = 4;

// A block fills a tile. Each lane has two slots, and the warps take turns at the offsets.
// It finds in `rows` the slot that each comes from.
__global__ void fill_tiles(const __grid_constant__ TileOrder args, Plain plain, int32_t* neighbors) {
  await_predecessor();
  const int64_t slot = int64_t{blockIdx.x} * kTileSlots + lane_index() * 2;
  int32_t source[2];
  for (int i = 0; i < 2; ++i) source[i] = slot + i < plain.slots ? args.rows[slot + i] : -1;
  for (int word = 0; word * 32 < plain.offsets; ++word) {
    uint32_t mask[2];
    for (int i = 0; i < 2; ++i) mask[i] = source[i] >= 0 ? plain.mask(word, source[i]) : 0;
    const uint32_t used = or_over_warp(mask[0] | mask[1]);
    if (threadIdx.x == 0) args.used[int64_t{word} * gridDim.x + blockIdx.x] = used;

    int32_t neighbor[32 / kTileWarps][2];
#pragma unroll
    for (int j = 0; j < 32 / kTileWarps; ++j) {
      const int bit = j * kTileWarps + warp_index();
      const int32_t* column = plain.neighbors + (word * 32 + bit) * plain.pitch;
      for (int i = 0; i < 2; ++i) neighbor[j][i] = mask[i] >> bit & 1 ? column[source[i]] : -1;
    }
#pragma unroll
    for (int j = 0; j < 32 / kTileWarps; ++j) {
      const int bit = j * kTileWarps + warp_index();
      int32_t* column = neighbors + (word * 32 + bit) * plain.pitch;
      if (used >> bit & 1) *reinterpret_cast<int2*>(column + slot) = {neighbor[j][0], neighbor[j][1]};
    }
  }
  __syncthreads();
  if (warp_index() < 2 && plain.rows) {
    const int32_t from = warp_index() ? source[1] : source[0];
    if (from >= 0) args.rows[slot + warp_index()] = plain.rows[from];
  }
}

// A warp takes kTablePadding slots under one offset at a time. Such pieces follow each other as the lists do.
__global__ void __launch_bounds__(kCooperativeThreads)
    write_pairs(const __grid_constant__ PairLists args, Plain plain, int64_t* totals) {
  constexpr int kRounds = kTablePadding / 32;
  const uint32_t per_offset = plain.pitch / kTablePadding;
  const WarpRun own(per_offset * plain.offsets, 1);

  int count = 0;
  for (uint32_t piece = own.begin; piece < own.end; ++piece) {
    const uint32_t offset = piece / per_offset;
    const auto* masks = reinterpret_cast<const uint4*>(plain.masks + offset / 32 * plain.pitch +
                                                       piece % per_offset * kTablePadding);
#pragma unroll
    for (int i = 0; i < kRounds / 4; ++i) {
      const uint4 four = masks[32 * i + lane_index()];
      for (const uint32_t mask : {four.x, four.y, four.z, four.w}) count += mask >> offset % 32 & 1;
    }
  }
  int64_t next = sum_before_warp(sum_over_warp(count), totals);

  for (uint32_t piece = own.begin; piece < own.end; ++piece) {
    const uint32_t offset = piece / per_offset, slot = piece % per_offset * kTablePadding + lane_index();
    if (slot == 0) args.starts[offset] = min(next, args.capacity);
    int32_t inputs[kRounds], outputs[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      inputs[i] = plain.mask(offset / 32, slot + 32 * i) >> offset % 32 & 1 ? 0 : -1;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const bool exists = inputs[i] == 0;
      outputs[i] = slot + 32 * i;
      if (exists) inputs[i] = plain.neighbors[offset * plain.pitch + outputs[i]];
      if (exists && plain.rows) outputs[i] = plain.rows[outputs[i]];
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const uint32_t lanes = __ballot_sync(kAllLanes, inputs[i] >= 0);
      const int64_t place = next + count_before_lane(lanes);
      if (inputs[i] >= 0 && place < args.capacity)
        args.inputs[place] = inputs[i], args.outputs[place] = outputs[i];
      next += __popc(lanes);
    }
  }
  if (thread_index() == gridDim.x * kCooperativeThreads - 1)
    args.starts[plain.offsets] = min(next, args.capacity);
}

void cut_into_tiles(const Plain& plain, const TileOrder& tiling, int32_t* neighbors, const Launch& launch) {
  const Sorter sorter(plain.slots, false, launch);
  start(sort_by_masks, sorter.grid, launch, tiling, plain, sorter);
  const Grid grid{dim3(plain.pitch / kTileSlots), 32 * kTileWarps, 0, true};
  start(fill_tiles, grid, launch, tiling, plain, neighbors);
}

void list_pairs(Plain plain, const PairLists& pairs, const Launch& launch) {
  plain.offsets = pairs.offsets;
  const Grid grid =
      cooperative_grid_for(plain.pitch / kTablePadding * plain.offsets, kCooperativeWarps, launch);
  start(write_pairs, grid, launch, pairs, plain, launch.scratch<int64_t>(grid.blocks.x));
}

}  // namespace

void build_table(const BuildTableArgs& args, const Launch& launch) {
  const int offsets = offsets_of(args.search.geometry);
  const bool tiled = args.tiling.used;
  if (args.neighbors && !tiled) search_for_neighbors(args.search, {args.neighbors, nullptr, offsets}, launch);
  if (!tiled && !args.pairs.starts) return;
  const Plain plain = Plain::search(args.search, tiled ? offsets : args.pairs.offsets, launch);
  if (tiled) cut_into_tiles(plain, args.tiling, args.neighbors, launch);
  if (args.pairs.starts) list_pairs(plain, args.pairs, launch);
}

}  // namespace sparsepool
