// The search that every form of a table starts from.
#pragma once

#include "interface/rules.h"

namespace sparsepool {

// A table in sorted order, which may stop after any line of offsets along the last axis.
struct Found {
  int32_t* neighbors;  // [offsets, pitch]. If there are masks, it is unwritten where there is no neighbour.
  uint32_t* masks;     // [ceil(offsets / 32), pitch], optional: a bit for each neighbour that a slot has
  int offsets;
};

void search_for_neighbors(const Search& search, const Found& found, const Launch& launch);

}  // namespace sparsepool
