#include "common/groups.h"

#include "cpu/numeric.h"
#include "cpu/parallel.h"

namespace sparsepool {

void separate_groups(const SeparateGroupsArgs& args, const Launch& launch) {
  constexpr int64_t kSlotsPerTask = 1024;
  const int64_t channels = int64_t{args.groups} * args.group_outputs;
  with_type(args.dtype, [&](auto zero) {
    parallel_for(args.table.slots, kSlotsPerTask, launch, [&](int64_t begin, int64_t end) {
      for (int64_t slot = begin; slot < end; ++slot) {
        for (int64_t c = 0; c < channels; ++c) separate_value<decltype(zero)>(args, slot, c, read);
      }
    });
  });
}

}  // namespace sparsepool
