// Choosing how many of a row's values a thread moves at once.
#pragma once

#include <type_traits>

#include "cuda/numeric.cuh"

namespace sparsepool {

// Calls body(T{}, width) with the widest of 16 bytes, 4 values and 1 value that divides the rows.
template <typename Body>
void with_packs(DType dtype, int64_t channels, bool aligned, Body&& body) {
  with_type(dtype, [&](auto zero) {
    constexpr int kWidest = 16 / sizeof(zero);
    if (aligned && channels % kWidest == 0) return body(zero, std::integral_constant<int, kWidest>{});
    if (aligned && channels % 4 == 0) return body(zero, std::integral_constant<int, 4>{});
    return body(zero, std::integral_constant<int, 1>{});
  });
}

}  // namespace sparsepool
