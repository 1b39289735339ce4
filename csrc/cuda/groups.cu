#include "common/groups.h"

#include "cuda/launch.cuh"
#include "cuda/numeric.cuh"

namespace sparsepool {
namespace {

// A warp takes a row.
template <typename T>
__global__ void separate_rows(const __grid_constant__ SeparateGroupsArgs args) {
  const int64_t slot = thread_index() / 32, channels = int64_t{args.groups} * args.group_outputs;
  if (slot >= args.table.slots) return;
  const auto read_at = [](const Floats& from, int64_t i) { return read(from, i); };
  for (int64_t c = lane_index(); c < channels; c += 32) separate_value<T>(args, slot, c, read_at);
}

}  // namespace

void separate_groups(const SeparateGroupsArgs& args, const Launch& launch) {
  with_type(args.dtype, [&](auto zero) {
    start(separate_rows<decltype(zero)>, grid_for(32 * args.table.slots), launch, args);
  });
}

}  // namespace sparsepool
