// Building a table, and from it the two forms that the convolution kernels read: tiles and pair lists.
#include "common/sites.h"
#include "cuda/rules/scratch.cuh"

namespace sparsepool {
namespace {

// Neighbouring threads hold neighbouring sites, so their searches run through the same cache lines.
template <int kWidth>
__global__ void search(FindNeighborsArgs args, Window window) {
  find_neighbors_of<kWidth>(args, window, thread_index());
}

__device__ bool has_neighbor(const uint32_t* masks, int64_t pitch, int offset, int64_t slot) {
  return masks[offset / 32 * pitch + slot] >> offset % 32 & 1;
}

// In Gray order, consecutive masks differ by one offset. In plain order a carry changes many.
__global__ void rank_masks(const __grid_constant__ CutIntoTilesArgs args, uint32_t* keys, int32_t* slots) {
  const int64_t slot = thread_index();
  if (slot >= args.table.slots) return;
  uint32_t key = slot >> args.chunk_bits, parity = 0;
#pragma unroll 4
  for (int i = 0; i < args.key_bits; ++i) {
    parity ^= has_neighbor(args.masks, args.table.pitch, static_cast<int>(args.key_offsets[i]), slot);
    key = key << 1 | parity;
  }
  keys[slot] = key;
  slots[slot] = slot;
}

constexpr int kTileWarps = 4;

// A block fills a tile. Each lane has two slots, and the warps take turns at the offsets.
__global__ void fill_tiles(CutIntoTilesArgs args, const int32_t* sources) {
  const Table& from = args.table;
  const int warp = threadIdx.x / 32;
  const int64_t slot = int64_t{blockIdx.x} * kTileSlots + threadIdx.x % 32 * 2;
  int32_t source[2];
  for (int i = 0; i < 2; ++i) {
    source[i] = slot + i < from.slots ? sources[slot + i] : -1;
    if (warp == 0 && source[i] >= 0) args.rows[slot + i] = from.rows ? from.rows[source[i]] : source[i];
  }
  for (int word = 0; word * 32 < from.offsets; ++word) {
    uint32_t mask[2];
    for (int i = 0; i < 2; ++i) mask[i] = source[i] >= 0 ? args.masks[word * from.pitch + source[i]] : 0;
    const uint32_t used = __reduce_or_sync(kAllLanes, mask[0] | mask[1]);
    if (threadIdx.x == 0) args.used[int64_t{word} * gridDim.x + blockIdx.x] = used;

    int32_t neighbor[32 / kTileWarps][2];
#pragma unroll
    for (int j = 0; j < 32 / kTileWarps; ++j) {
      const int bit = j * kTileWarps + warp;
      const int32_t* column = from.neighbors + (word * 32 + bit) * from.pitch;
      for (int i = 0; i < 2; ++i) neighbor[j][i] = mask[i] >> bit & 1 ? column[source[i]] : -1;
    }
#pragma unroll
    for (int j = 0; j < 32 / kTileWarps; ++j) {
      const int bit = j * kTileWarps + warp;
      int32_t* column = args.neighbors + (word * 32 + bit) * from.pitch;
      if (used >> bit & 1) *reinterpret_cast<int2*>(column + slot) = {neighbor[j][0], neighbor[j][1]};
    }
  }
}

// The piece of a table that a warp turns into pairs: kTablePadding slots under one offset.
struct Piece {
  static constexpr int kRounds = kTablePadding / 32;

  __device__ Piece(const ListPairsArgs& args) {
    const int64_t per_offset = args.table.pitch / kTablePadding;
    const int64_t along = thread_index() / 32;
    offset = blockIdx.y;
    index = offset * per_offset + along;
    slot = along * kTablePadding + threadIdx.x % 32;
    exists = along < per_offset;
    is_first = along == 0;
    is_last = along == per_offset - 1 && offset == args.table.offsets - 1;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      present[i] = exists && has_neighbor(args.masks, args.table.pitch, offset, slot + 32 * i);
    }
  }

  int offset;
  int64_t index, slot;
  bool exists, is_first, is_last;
  bool present[kRounds];
};

__global__ void count_pairs(ListPairsArgs args, uint64_t* counts) {
  const Piece piece(args);
  int count = 0;
  for (int i = 0; i < Piece::kRounds; ++i) count += piece.present[i];
  count = __reduce_add_sync(kAllLanes, count);
  if (piece.exists && threadIdx.x % 32 == 0) counts[piece.index] = count;
}

__global__ void write_pairs(ListPairsArgs args, const uint64_t* firsts) {
  const Piece piece(args);
  if (!piece.exists) return;
  const Table& table = args.table;
  const int lane = threadIdx.x % 32;
  int64_t next = firsts[piece.index];
  if (piece.is_first && lane == 0) args.starts[piece.offset] = min(next, args.capacity);

  int32_t input[Piece::kRounds], output[Piece::kRounds];
#pragma unroll
  for (int i = 0; i < Piece::kRounds; ++i) {
    const int64_t slot = piece.slot + 32 * i;
    input[i] = piece.present[i] ? table.neighbors[piece.offset * table.pitch + slot] : -1;
    output[i] = piece.present[i] && table.rows ? table.rows[slot] : slot;
  }
#pragma unroll
  for (int i = 0; i < Piece::kRounds; ++i) {
    const uint32_t lanes = __ballot_sync(kAllLanes, piece.present[i]);
    const int64_t place = next + __popc(lanes & ((1u << lane) - 1));
    if (piece.present[i] && place < args.capacity)
      args.inputs[place] = input[i], args.outputs[place] = output[i];
    next += __popc(lanes);
  }
  if (piece.is_last && lane == 0) args.starts[table.offsets] = min(next, args.capacity);
}

}  // namespace

void find_neighbors(const FindNeighborsArgs& args, const Launch& launch) {
  const Window window(args.geometry, args.geometry.transposed);
  with_width(args.geometry.dims, [&](auto width) {
    start(search<decltype(width)::value>, grid_for(args.pitch, 128), launch, args, window);
  });
}

void cut_into_tiles(const CutIntoTilesArgs& args, const Launch& launch) {
  const Table& table = args.table;
  Scratch scratch(args.workspace, table.slots, launch);
  start(rank_masks, grid_for(table.slots), launch, args, scratch.short_keys(), scratch.values);
  // With more chunks than the key has room for, some far apart share a number. That costs only locality.
  scratch.sort_short_pairs(std::min(32, args.key_bits + bit_length((table.slots - 1) >> args.chunk_bits)));
  start(fill_tiles, {dim3(table.pitch / kTileSlots), 32 * kTileWarps}, launch, args, scratch.values);
}

void list_pairs(const ListPairsArgs& args, const Launch& launch) {
  const int64_t pieces = args.table.pitch / kTablePadding;
  Scratch scratch(args.workspace, pieces * args.table.offsets, launch);
  Grid grid = grid_for(32 * pieces);
  grid.blocks.y = args.table.offsets;
  start(count_pairs, grid, launch, args, scratch.keys);
  scratch.sum_before();
  start(write_pairs, grid, launch, args, scratch.keys);
}

}  // namespace sparsepool
