// Pooling over windows. Sums are float32.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

enum class WindowMode { sum, mean, max };

struct PoolingArgs {
  const void* features;  // [input rows, channels]
  DType dtype;
  int channels;
  Table table;  // not cut into tiles
  WindowMode mode;
  int32_t* counts;   // [pooled rows], for mean: the active sites in each window
  int16_t* winners;  // [pooled rows, channels], for max: the first offset that holds it
  void* out;         // [slots, channels]
};

// Reduces each row's neighbours, and fills `counts` or `winners` unless it is null. A row without neighbours
// gives 0. NaN is the greatest value.
void pooling(const PoolingArgs& args, const Launch& launch);

// Each input row gathers its share of the gradient `features`, over the reverse table.
void pooling_grad(const PoolingArgs& args, const Launch& launch);

}  // namespace sparsepool
