// The loop of the layers that keep their channels apart: each output row reduces its neighbours' rows.
#pragma once

#include <vector>

#include "common/table.h"
#include "cpu/numeric.h"
#include "cpu/parallel.h"

namespace sparsepool {

struct Link {
  int offset;
  int64_t row;
};

// Calls reduce(row, links, values) for each output row, with its links by ascending offset and `values` all
// 0. What that leaves in `values` becomes the row of `out`.
template <typename T, typename Reduce>
void reduce_neighbors(const Table& table, int channels, T* out, const Launch& launch, Reduce&& reduce) {
  constexpr int kPieceSlots = 512;
  parallel_for(table.slots, kPieceSlots, launch, [&, channels](int64_t begin, int64_t end) {
    std::vector<float> values(channels);
    std::vector<Link> links;
    for (int64_t slot = begin; slot < end; ++slot) {
      // Whether a neighbour is there cannot be predicted, so the list is made without a branch.
      links.resize(table.offsets);
      int count = 0;
      for (int offset = 0; offset < table.offsets; ++offset) {
        links[count] = {offset, neighbor_of(table, offset, slot)};
        count += links[count].row >= 0;
      }
      links.resize(count);
      std::fill(values.begin(), values.end(), 0.f);
      const int64_t row = row_of(table, slot);
      reduce(row, links, values.data());
      std::copy(values.begin(), values.end(), out + row * channels);
    }
  });
}

}  // namespace sparsepool
