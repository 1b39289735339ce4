// The loop of the layers that keep their channels apart: each output row reduces its neighbours' rows.
#pragma once

#include <vector>

#include "common/table.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace sparsepool {

struct Link {
  int offset;
  int64_t row;
};

// A slot's neighbours, by ascending offset.
struct Links {
  Link* first;
  int count;

  const Link* begin() const { return first; }
  const Link* end() const { return first + count; }
};

// Calls visit(row, links) on the slots from `begin` to `end`. Rows lie anywhere in memory, so it looks a few
// slots ahead, and starts to fetch their rows of `outputs` and their neighbours' of `inputs`.
template <typename T, typename Visit>
void for_each_slot(const Table table, int64_t begin, int64_t end, const T* inputs, const T* outputs,
                   int64_t channels, Visit&& visit) {
  constexpr int kAhead = 4;
  std::vector<Link> room(kAhead * table.offsets);
  Links waiting[kAhead];
  for (int64_t slot = begin; slot < end + kAhead; ++slot) {
    Links& links = waiting[slot % kAhead];
    if (slot >= begin + kAhead) visit(int64_t{row_of(table, slot - kAhead)}, links);
    if (slot >= end) continue;
    // Whether a neighbour is there cannot be predicted, so the list is made without a branch.
    Link* const list = room.data() + slot % kAhead * table.offsets;
    int count = 0;
    for (int offset = 0; offset < table.offsets; ++offset) {
      const int32_t row = neighbor_of(table, offset, slot);
      list[count] = {offset, row};
      count += row >= 0;
    }
    links = {list, count};
    prefetch(outputs + row_of(table, slot) * channels, channels);
    for (const Link& link : links) prefetch(inputs + link.row * channels, channels);
  }
}

// Calls reduce(row, links, c, lanes) for each vector of each output row, and stores what it returns.
// `args` has `features`, `channels`, `table` and `out`.
template <typename T, typename Args, typename Reduce>
void reduce_neighbors(const Args& args, const Launch& launch, Reduce&& reduce) {
  constexpr int kPieceSlots = 1024;
  const T* features = static_cast<const T*>(args.features);
  T* out = static_cast<T*>(args.out);
  const int channels = args.channels;
  parallel_for(args.table.slots, kPieceSlots, launch, [&](int64_t begin, int64_t end) {
    for_each_slot(args.table, begin, end, features, out, channels, [=](int64_t row, Links links) {
      for_each_vector(channels, [&](int c, int lanes) {
        store(out + row * channels + c, reduce(row, links, c, lanes), lanes);
      });
    });
  });
}

}  // namespace sparsepool
