// The matrix product behind a convolution and both its gradients: sums += left * right.
//
// Each row of `left` and of `sums` comes by a pointer of its own, so gathering and scattering cost nothing.
// A row's result does not depend on which rows come with it.
#pragma once

#include <algorithm>

#include "cpu/memory.h"
#include "cpu/vector.h"

namespace sparsepool {

// A tile of sums stays in registers while the product runs down its depth. It is two vectors wide, which
// divides the usual channel counts (32, 64, 96) on every instruction set. Six rows then fill 16 registers:
// 12 sums, 2 vectors of `right` and a value of `left`. Twelve sums keep two multipliers of latency four
// busy, on eight loads. With 32 registers the limit is the integer ones, of which each row needs one.
constexpr int kTileVectors = 2;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileRows = kVectorRegisters == 32 ? 8 : 6;

// A matrix cut into panels as wide as a tile, each of them contiguous. The last is padded with zeros.
struct Panels {
  float* data;
  int64_t rows;
  int columns;

  static int64_t size(int64_t rows, int columns) { return rows * round_up(columns, kTileColumns); }

  float* at(int64_t row, unsigned column) const {
    return data + (column / kTileColumns * rows + row) * kTileColumns + column % kTileColumns;
  }

  template <typename T>
  void set_row(int64_t row, const T* values) const {
    for_each_vector(columns,
                    [&](int column, int lanes) { store(at(row, column), load(values + column, lanes)); });
    for (int column = round_up(columns, kLanes); column % kTileColumns; column += kLanes)
      store(at(row, column), Vector{});
  }
};

// sums[r][column + c] += sum over d of left[r][d * kStep] * panel[d][c], for kRows rows and a tile's columns.
template <int kStep, int kRows>
void multiply_tile(const float* const* left, const float* panel, int depth, float* const* sums, int column) {
  Vector tile[kRows][kTileVectors] = {};
  for (int64_t d = 0; d < depth; ++d) {
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kTileVectors; ++v) {
        tile[r][v] =
            multiply_add(left[r][d * kStep], load(panel + d * kTileColumns + v * kLanes), tile[r][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    float* const row = sums[r] + column;
    for (int v = 0; v < kTileVectors; ++v) store(row + v * kLanes, load(row + v * kLanes) + tile[r][v]);
  }
}

// The same for any number of rows. Those left over get a lower tile, so no multiplication is wasted.
template <int kStep, int kRows, typename Meanwhile>
void multiply_panel(int rows, const float* const* left, const float* panel, int depth, float* const* sums,
                    int column, Meanwhile& meanwhile) {
  for (; rows >= kRows; rows -= kRows, left += kRows, sums += kRows) {
    meanwhile();
    multiply_tile<kStep, kRows>(left, panel, depth, sums, column);
  }
  if constexpr (kRows > 1) {
    if (rows > 0) multiply_panel<kStep, kRows - 1>(rows, left, panel, depth, sums, column, meanwhile);
  }
}

// Multiplies by the first `depth` rows of `right`. Rows of `sums` are padded to whole tiles.
// A panel stays in the first-level cache while all rows pass by it.
//
// prefetch_row(i) is called for each i below `next_rows`, a few before each tile. So the next product's rows
// arrive while this one computes; asked for all at once, they would stall it.
template <int kStep, typename PrefetchRow>
void multiply(int rows, const float* const* left, const Panels& right, int depth, float* const* sums,
              int next_rows, PrefetchRow&& prefetch_row) {
  const int tiles = ceil_div(rows, kTileRows) * ceil_div(right.columns, kTileColumns);
  auto meanwhile = [&, share = ceil_div(next_rows, std::max(tiles, 1)), row = 0]() mutable {
    for (const int end = std::min(row + share, next_rows); row < end; ++row) prefetch_row(row);
  };
  for (int column = 0; column < right.columns; column += kTileColumns) {
    multiply_panel<kStep, kTileRows>(rows, left, right.at(0, column), depth, sums, column, meanwhile);
  }
}

}  // namespace sparsepool
