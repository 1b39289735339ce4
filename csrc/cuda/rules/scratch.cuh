// The rules kernels' workspace, and the sorts and sums that run in it.
#pragma once

#include "cuda/launch.cuh"

namespace sparsepool {

// Items are written to `keys` and `values`. Each method leaves those pointing at its result.
class Scratch {
 public:
  static int64_t bytes(int64_t items);
  Scratch(void* workspace, int64_t items, const Launch& launch);

  // Stable sorts by the low `bits` of the keys.
  void sort_keys(int bits);
  void sort_pairs(int bits);
  void sort_short_pairs(int bits);

  // Copies each distinct sorted key but `skipped`.
  void copy_distinct(uint64_t skipped, int64_t* out, int64_t* count);

  // Replaces each key by the sum of those before it.
  void sum_before();

  uint32_t* short_keys() const { return reinterpret_cast<uint32_t*>(keys); }

  uint64_t* keys;
  int32_t* values;

 private:
  template <typename Key>
  void sort_pairs_by(int bits);

  uint64_t* other_keys_;
  int32_t* other_values_;
  void* temporary_;
  size_t temporary_bytes_;
  int items_;
  cudaStream_t stream_;
};

}  // namespace sparsepool
