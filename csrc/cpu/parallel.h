// Sharing work among torch's threads.
#pragma once

#include <algorithm>
#include <exception>

#include "interface/types.h"

namespace sparsepool {

// Calls body(begin, end) on pieces of `grain` items. The pieces do not depend on the thread count, so neither
// does a result that is added up piece by piece.
template <typename Body>
void parallel_for(int64_t items, int64_t grain, const Launch& launch, Body&& body) {
  const int64_t pieces = ceil_div(items, grain);
  const auto run = [&](int64_t piece) { body(piece * grain, std::min(items, (piece + 1) * grain)); };
  // A forked DataLoader worker has one thread, and would hang if it woke its parent's pool.
  if (launch.workers == 1 || pieces <= 1) {
    for (int64_t piece = 0; piece < pieces; ++piece) run(piece);
    return;
  }
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic) num_threads(launch.workers)
  for (int64_t piece = 0; piece < pieces; ++piece) {
    try {
      run(piece);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace sparsepool
