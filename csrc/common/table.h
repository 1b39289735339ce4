// Reading a table, an entry at a time.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

// Whether an entry was written. All are, unless the table is cut into tiles.
HOST_DEVICE bool is_used(const Table& table, int offset, int64_t slot) {
  return !table.used || table.used[(offset / 32 * table.pitch + slot) / kTileSlots] >> offset % 32 & 1;
}

// The input row under an offset, or -1.
HOST_DEVICE int32_t neighbor_of(const Table& table, int offset, int64_t slot) {
  return table.neighbors ? table.neighbors[offset * table.pitch + slot] : static_cast<int32_t>(slot);
}

HOST_DEVICE int32_t row_of(const Table& table, int64_t slot) {
  return table.rows ? table.rows[slot] : static_cast<int32_t>(slot);
}

}  // namespace sparsepool
