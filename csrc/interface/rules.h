// From coordinates to index tables. Sites are int32 rows [batch, axis 0, axis 1, ...], compared as words are.
#pragma once

#include "interface/types.h"

namespace sparsepool {

constexpr int kMaxDims = 4;
constexpr int kMaxWidth = 1 + kMaxDims;

// Offset j of coarse site o meets the fine site o * stride - padding + j * dilation.
// A convolution computes the coarse sites from the fine ones, a transposed one the fine from the coarse.
struct Geometry {
  int dims;
  Ints<kMaxDims> size, stride, padding, dilation;
  bool transposed;
};

// The cells low <= site < low + extent, numbered in sorted order. There are under 2^62.
struct Box {
  Ints<kMaxWidth> low, extent;
};

// The input row under each kernel offset of each output row. Output rows are visited in an order that suits
// the kernels: slot s stands for output row rows[s].
struct Table {
  const int32_t* neighbors;  // [offsets, pitch]: input row or -1. Null for one offset that keeps the rows.
  const int32_t* rows;       // [slots]; null if slot s is row s
  const uint32_t* used;      // [ceil(offsets / 32), pitch / 64], only in a table cut into tiles: the offsets
                             // that each 64 slots use. `neighbors` is unwritten under the other offsets.
  int64_t slots;
  int64_t pitch;  // slots, rounded up to kTablePadding. The extra slots hold -1.
  int offsets;
};
constexpr int kTileSlots = 64;
constexpr int kTablePadding = 256;

// The same links as lists, one for each offset, each in the sorted order of its sites.
struct Pairs {
  const int32_t* inputs;   // null for one offset that pairs each of `rows` rows with itself
  const int32_t* outputs;  // likewise
  const int64_t* starts;   // [offsets + 1]: where each list begins
  int64_t rows;            // no list is longer
  int offsets;
  bool mirrored;  // CUDA: the lists stop after the centre. The later ones are the earlier with their sides
                  // swapped.
};

// A stable sort that also reports what there is to check. Sites whose box breaks its limit come out in a
// wrong order.
struct SortSitesArgs {
  const int32_t* coords;  // [rows, 1 + dims], rows > 0
  int64_t rows;
  int dims;
  int32_t* sorted;  // [rows, 1 + dims]
  int32_t* order;   // [rows]: sorted[i] = coords[order[i]]
  int32_t* report;  // [2 * (1 + dims) + 1]: each column's least, each one's greatest, the number of repeats
};
void sort_sites(const SortSitesArgs& args, const Launch& launch);

// The distinct cells of `box` that the input sites reach, ascending.
struct ReachSitesArgs {
  const int32_t* coords;  // [rows, 1 + dims], rows > 0
  int64_t rows;
  const int32_t* input_count;  // optional; see real_rows
  Geometry geometry;
  Box box;
  int per_site;      // the most cells that one site can reach
  int32_t* reached;  // [capacity, 1 + dims]: as many of the cells as fit
  int64_t capacity;
  int32_t* count;  // of all the cells
};
void reach_sites(const ReachSitesArgs& args, const Launch& launch);

// What a table is made from. Either list may repeat a site: each output row gets its slot, and of the input
// rows the first is the neighbour.
struct Search {
  const int32_t* outputs;      // [slots, 1 + dims], sorted
  const int32_t* output_rows;  // [slots]: the row of each; null if they were sorted already
  const int32_t* inputs;       // [input_rows, 1 + dims], sorted
  const int32_t* order;        // [input_rows], likewise
  int64_t slots, pitch, input_rows;
  const int32_t*
      output_count;  // These two are optional; see real_rows. Padding has no neighbours, and is none.
  const int32_t* input_count;
  Geometry geometry;
};

// CUDA only. Slots with like neighbours share a tile, which can skip the other offsets. Within a chunk, the
// tiles that use the fewest offsets come first.
struct TileOrder {
  int32_t* rows;  // these two parts of the table
  uint32_t* used;
  Ints<32> key_offsets;  // the offsets to sort by, the weightiest first
  int key_bits;          // how many of them there are
  int chunk_bits;        // slots move only within chunks of 2^chunk_bits, at least kTablePadding
};

struct PairLists {
  int32_t* inputs;   // [capacity]
  int32_t* outputs;  // [capacity]
  int64_t* starts;   // [offsets + 1]
  int64_t capacity;  // what distinct sites can need; repeated ones may overrun it, and lose pairs
  int offsets;       // CUDA: it may stop after the centre
};

// A table, its pair lists, or both from one search. There is at least one slot.
struct BuildTableArgs {
  Search search;
  int32_t* neighbors;  // [offsets, pitch], optional
  TileOrder tiling;    // optional. Without it the slots are the output sites in sorted order.
  PairLists pairs;     // optional
};
void build_table(const BuildTableArgs& args, const Launch& launch);

}  // namespace sparsepool
