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

// A slot's neighbours, by ascending offset.
class Links {
 public:
  explicit Links(const Table& table) : table_(table), links_(table.offsets) {}

  // Whether a neighbour is there cannot be predicted, so the list is made without a branch.
  const Links& of(int64_t slot) {
    int count = 0;
    for (int offset = 0; offset < table_.offsets; ++offset) {
      const int32_t row = neighbor_of(table_, offset, slot);
      links_[count] = {offset, row};
      count += row >= 0;
    }
    count_ = count;
    return *this;
  }

  int size() const { return count_; }
  const Link* begin() const { return links_.data(); }
  const Link* end() const { return begin() + count_; }

 private:
  const Table table_;
  std::vector<Link> links_;
  int count_ = 0;
};

// Calls reduce(row, links, values) for each output row, with `values` all 0. What that leaves in `values`
// becomes the row of `out`.
template <typename T, typename Reduce>
void reduce_neighbors(const Table& table, int channels, T* out, const Launch& launch, Reduce&& reduce) {
  constexpr int kPieceSlots = 512;
  parallel_for(table.slots, kPieceSlots, launch, [&](int64_t begin, int64_t end) {
    std::vector<float> values(channels);
    Links links(table);
    for (int64_t slot = begin; slot < end; ++slot) {
      const int64_t row = row_of(table, slot);
      std::fill_n(values.data(), channels, 0.f);
      reduce(row, links.of(slot), values.data());
      std::copy_n(values.data(), channels, out + row * channels);
    }
  });
}

}  // namespace sparsepool
