#include "common/psa_mask.h"

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace sparsepool {
namespace {

constexpr int64_t kGrain = 1 << 16;  // values that a thread takes at once

template <typename T>
void fill_slab(const PsaMaskArgs& args, int64_t slab) {
  const int columns = plane_columns(args);
  const int64_t plane_size = args.height * args.width, step = psa_step(args);
  const T* from = static_cast<const T*>(args.from);
  T* out = static_cast<T*>(args.out) + slab * columns * plane_size;
  std::fill_n(out, columns * plane_size, 0);
  for (int h = 0; h < args.height; ++h) {
    for (int w = 0; w < args.width; ++w, ++out) {
      const PsaSource source = psa_source(args, slab / plane_rows(args), slab % plane_rows(args), h, w);
      for (int c = std::max(source.begin, 0); c < std::min(source.end, columns); ++c) {
        out[c * plane_size] = from[source.origin + c * step];
      }
    }
  }
}

}  // namespace

void psa_mask(const PsaMaskArgs& args, const Launch& launch) {
  const int64_t slabs = args.batch * plane_rows(args);
  const int64_t slab_size = int64_t{plane_columns(args)} * args.height * args.width;
  with_bits(args.dtype, [&](auto zero) {
    using T = decltype(zero);
    prefer_huge_pages(static_cast<T*>(args.out), slabs * slab_size);
    parallel_for(slabs, ceil_div(kGrain, slab_size), launch, [&](int64_t begin, int64_t end) {
      for (int64_t slab = begin; slab < end; ++slab) fill_slab<T>(args, slab);
    });
  });
}

}  // namespace sparsepool
