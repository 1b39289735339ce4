// The only user of CUB, which is slow to compile.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>
#include <utility>

#include "cuda/rules/scratch.cuh"
#include "interface/rules.h"

namespace sparsepool {
namespace {

// CUB wants a few histograms, and a kilobyte for each tile of some thousand items. It refuses too little, and
// asking it how much takes as long as a launch.
int64_t temporary_bytes(int64_t items) { return (1 << 18) + 2 * items; }

struct IsDistinct {
  const uint64_t* keys;
  uint64_t skipped;

  HOST_DEVICE bool operator()(int i) const {
    return keys[i] != skipped && (i == 0 || keys[i] != keys[i - 1]);
  }
};

}  // namespace

int64_t Scratch::bytes(int64_t items) {
  return 2 * (sizeof(uint64_t) + sizeof(int32_t)) * round_up(items, 64) + temporary_bytes(items);
}

Scratch::Scratch(void* workspace, int64_t items, const Launch& launch)
    : temporary_bytes_(temporary_bytes(items)), items_(items), stream_(stream_of(launch)) {
  const int64_t room = round_up(items, 64);
  keys = static_cast<uint64_t*>(workspace);
  other_keys_ = keys + room;
  values = reinterpret_cast<int32_t*>(other_keys_ + room);
  other_values_ = values + room;
  temporary_ = other_values_ + room;
}

void Scratch::sort_keys(int bits) {
  cub::DoubleBuffer<uint64_t> both(keys, other_keys_);
  check(cub::DeviceRadixSort::SortKeys(temporary_, temporary_bytes_, both, items_, 0, bits, stream_));
  if (both.selector) std::swap(keys, other_keys_);
}

template <typename Key>
void Scratch::sort_pairs_by(int bits) {
  cub::DoubleBuffer<Key> both_keys(reinterpret_cast<Key*>(keys), reinterpret_cast<Key*>(other_keys_));
  cub::DoubleBuffer<int32_t> both_values(values, other_values_);
  check(cub::DeviceRadixSort::SortPairs(temporary_, temporary_bytes_, both_keys, both_values, items_, 0, bits,
                                        stream_));
  if (both_keys.selector) std::swap(keys, other_keys_);
  if (both_values.selector) std::swap(values, other_values_);
}

void Scratch::sort_pairs(int bits) { sort_pairs_by<uint64_t>(bits); }
void Scratch::sort_short_pairs(int bits) { sort_pairs_by<uint32_t>(bits); }

void Scratch::copy_distinct(uint64_t skipped, int64_t* out, int64_t* count) {
  const auto flags =
      thrust::make_transform_iterator(thrust::counting_iterator<int>(0), IsDistinct{keys, skipped});
  check(cub::DeviceSelect::Flagged(temporary_, temporary_bytes_, keys, flags, out, count, items_, stream_));
}

void Scratch::sum_before() {
  check(cub::DeviceScan::ExclusiveSum(temporary_, temporary_bytes_, keys, other_keys_, items_, stream_));
  std::swap(keys, other_keys_);
}

int64_t rules_workspace(const RulesWorkspaceArgs& args, const Launch&) { return Scratch::bytes(args.items); }

}  // namespace sparsepool
