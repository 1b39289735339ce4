// Reducing groups of rows to one row each, and spreading such rows back.
#pragma once

#include "interface/types.h"

namespace sparsepool {

// Group g has the rows order[starts[g]] to order[starts[g + 1] - 1]. No row is in two groups.
struct Groups {
  const int32_t* order;   // [entries]
  const int32_t* starts;  // [count + 1]
  const int32_t* owners;  // [rows]: each row's group. Any value outside [0, count) means none.
  int64_t entries;
  int64_t count;
};

enum class PoolingMode { sum, mean, max };

// An empty group gives 0. NaN is the greatest value.
struct ActivePoolingArgs {
  const void* features;  // [rows, channels]
  DType dtype;
  int channels;
  Groups groups;
  PoolingMode mode;
  void* out;         // [groups, channels]
  int32_t* winners;  // [groups, channels], for max: the first row that holds it, or -1
};
void active_pooling(const ActivePoolingArgs& args, const Launch& launch);

// The gradient of pooling. With `sum`, each row simply gets its group's values. There is at least one group.
struct SpreadGroupsArgs {
  const void* pooled;  // [groups, channels]
  DType dtype;
  int channels;
  Groups groups;
  PoolingMode mode;
  const int32_t* winners;
  void* out;  // [rows, channels]
  int64_t rows;
};
void spread_groups(const SpreadGroupsArgs& args, const Launch& launch);

// Takes the padding out of a table that nobody has checked. The groups are valid only if it finds no fault.
struct ReadPoolingTableArgs {
  const int32_t* table;  // [samples, 1 + max_active]: a count, then row numbers
  int64_t samples;
  int64_t max_active;
  int64_t rows;
  const int32_t* starts;  // [samples + 1]: the running sum of the counts
  int32_t* order;         // [samples * max_active]
  int32_t* owners;        // [rows], holding -1
  int32_t* faults;        // [2], holding 0: set if a count or row is out of range, and if a row is repeated
};
void read_pooling_table(const ReadPoolingTableArgs& args, const Launch& launch);

}  // namespace sparsepool
