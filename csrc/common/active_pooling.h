// What active pooling does in the same way on every device: its reductions and its tree of pieces.
//
// Level 0 of the tree is the entries. Item i of each further level stands for the i-th kPoolingPiece items of
// the level below, and is worked out only if they all belong to one group. The pieces depend on nothing but
// the groups' starts, so the result is reproducible.
#pragma once

#include <cstring>

#include "interface/active_pooling.h"

namespace sparsepool {

constexpr int kPoolingPiece = 128;

HOST_DEVICE int32_t bits_of(float value) {
  int32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HOST_DEVICE float float_of(int32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

struct Sum {
  float value;

  HOST_DEVICE static Sum empty() { return {0}; }
  HOST_DEVICE static Sum of(float value, int32_t) { return {value}; }
  HOST_DEVICE void join(Sum other) { value += other.value; }

  HOST_DEVICE float finish(const ActivePoolingArgs& args, int rows, int64_t) const {
    return args.mode == PoolingMode::mean && rows > 0 ? value / rows : value;
  }
};

// A value and its row in one integer, which is greater for a greater value, and then for an earlier row.
struct Max {
  int64_t key;

  // Makes a float's bits compare as the float does. It is its own inverse.
  HOST_DEVICE static int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

  HOST_DEVICE static Max empty() { return {INT64_MIN}; }
  HOST_DEVICE static Max of(float value, int32_t row) {
    // Adding 0 turns -0 into 0. On a GPU it also turns every NaN into the one with the greatest bits.
    int32_t bits = bits_of(value + 0.f);
#ifndef __CUDA_ARCH__
    bits = value != value ? INT32_MAX : bits;
#endif
    return {static_cast<int64_t>(static_cast<uint64_t>(ordered(bits)) << 32 | static_cast<uint32_t>(~row))};
  }
  HOST_DEVICE void join(Max other) { key = other.key > key ? other.key : key; }

  HOST_DEVICE float finish(const ActivePoolingArgs& args, int rows, int64_t at) const {
    args.winners[at] = ~static_cast<int32_t>(key);
    return rows > 0 ? float_of(ordered(static_cast<int32_t>(key >> 32))) : 0;
  }
};

struct Level {
  int64_t span = 1;  // entries that an item stands for
  int64_t items;
  int64_t first = 0;  // above level 0: the row of `partials` that holds item 0

  HOST_DEVICE explicit Level(const Groups& groups) : items(groups.entries) {}

  HOST_DEVICE Level above() const {
    Level next = *this;
    next.span *= kPoolingPiece;
    next.items /= kPoolingPiece;
    if (span > 1) next.first += items;
    return next;
  }

  HOST_DEVICE bool is_in_one_group(const Groups& groups, int64_t item) const {
    return groups.owners[groups.order[item * span]] == groups.owners[groups.order[(item + 1) * span - 1]];
  }
};

// A call's arguments, with room for the items above level 0.
template <typename Reducer>
struct Tree : ActivePoolingArgs {
  Reducer* partials;

  Tree(const ActivePoolingArgs& args, const Launch& launch)
      : ActivePoolingArgs(args),
        partials(launch.scratch<Reducer>(groups.entries / (kPoolingPiece - 1) * channels)) {}

  HOST_DEVICE Reducer* partial(const Level& level, int64_t item) const {
    return partials + (level.first + item) * channels;
  }
};

// `count` items of a level from `begin`, which leap over a gap after the first `head`.
struct Run {
  int begin, count, head = 0, gap = 0;

  HOST_DEVICE int operator[](int i) const { return begin + i + (i < head ? 0 : gap); }
};

HOST_DEVICE Run piece_below(int64_t item) { return {static_cast<int>(item * kPoolingPiece), kPoolingPiece}; }

// Calls visit(level, run) on the fewest items that make up a group: on each level, those that fill no piece.
template <typename Visit>
HOST_DEVICE void cover_group(const Groups& groups, int64_t group, Visit&& visit) {
  unsigned begin = groups.starts[group], end = groups.starts[group + 1];
  for (Level level(groups); begin < end; level = level.above()) {
    const unsigned first = ceil_div(begin, kPoolingPiece), last = end / kPoolingPiece;
    const int gap = first < last ? (last - first) * kPoolingPiece : 0;
    const int head = first * kPoolingPiece - begin;
    visit(level, Run{static_cast<int>(begin), static_cast<int>(end - begin) - gap, head, gap});
    begin = first;
    end = last;
  }
}

HOST_DEVICE int size_of_group(const Groups& groups, int64_t group) {
  return groups.starts[group + 1] - groups.starts[group];
}

HOST_DEVICE bool is_group(const Groups& groups, int32_t owner) { return owner >= 0 && owner < groups.count; }

// Reads one slot of a sample's line. claim(owner, sample) stores the sample and returns what was there.
template <typename Claim>
HOST_DEVICE void read_table_slot(const ReadPoolingTableArgs& args, int64_t sample, int64_t slot,
                                 Claim&& claim) {
  const int32_t* line = args.table + sample * (1 + args.max_active);
  const int32_t count = line[0];
  if (count < 0 || count > args.max_active) args.faults[0] = 1;
  if (slot >= count || slot >= args.max_active) return;
  const int64_t entry = args.starts[sample] + slot, row = line[1 + slot];
  if (row < 0 || row >= args.rows || entry < 0 || entry >= args.samples * args.max_active) {
    args.faults[0] = 1;
    return;
  }
  args.order[entry] = static_cast<int32_t>(row);
  if (claim(args.owners[row], static_cast<int32_t>(sample)) >= 0) args.faults[1] = 1;
}

}  // namespace sparsepool
