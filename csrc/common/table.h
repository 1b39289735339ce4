// Reading a table that is not cut into tiles.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

// The input row under an offset, or -1.
HOST_DEVICE int32_t neighbor_of(const Table& table, int offset, int64_t slot) {
  return table.neighbors ? table.neighbors[offset * table.pitch + slot] : static_cast<int32_t>(slot);
}

HOST_DEVICE int32_t row_of(const Table& table, int64_t slot) {
  return table.rows ? table.rows[slot] : static_cast<int32_t>(slot);
}

}  // namespace sparsepool
