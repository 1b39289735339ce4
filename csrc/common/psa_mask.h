// Where each value of the PSA mask's result comes from, in both modes and both directions.
//
// Either layout is [batch, plane rows, plane columns, height, width]. A slab is one plane row of one sample.
#pragma once

#include "interface/psa_mask.h"

namespace sparsepool {

HOST_DEVICE int plane_rows(const PsaMaskArgs& args) { return args.backward ? args.mask_height : args.height; }
HOST_DEVICE int plane_columns(const PsaMaskArgs& args) {
  return args.backward ? args.mask_width : args.width;
}

// At one position of a slab, plane column c gets from[origin + c * step] if begin <= c < end, and else 0.
struct alignas(16) PsaSource {
  int64_t origin;
  int begin, end;
};

HOST_DEVICE int64_t psa_step(const PsaMaskArgs& args) {
  const int64_t plane = args.height * args.width;
  if (args.backward) return args.distribute ? 1 : plane;
  return args.distribute ? 1 - plane : plane;
}

HOST_DEVICE PsaSource psa_source(const PsaMaskArgs& args, int64_t sample, int plane_row, int h, int w) {
  const int64_t plane = args.height * args.width, position = h * args.width + w;
  const int up = (args.mask_height - 1) / 2, left = (args.mask_width - 1) / 2;
  if (args.backward) {
    // Mask cell (plane_row, 0) here points to this row and column of the map.
    const int row = h + plane_row - up, column = w - left;
    if (row < 0 || row >= args.height) return {};
    const int64_t target = int64_t{row} * args.width + column;
    const int64_t origin = args.distribute ? position * plane + target : target * plane + position;
    return {sample * plane * plane + origin, -column, args.width - column};
  }
  // The mask cell that links this position and the map's (plane_row, 0).
  const int row = up + (args.distribute ? h - plane_row : plane_row - h),
            column = left + (args.distribute ? w : -w);
  if (row < 0 || row >= args.mask_height) return {};
  const int64_t cell = ((sample * args.mask_height + row) * args.mask_width + column) * plane;
  if (args.distribute) return {cell + plane_row * args.width, column + 1 - args.mask_width, column + 1};
  return {cell + position, -column, args.mask_width - column};
}

// Only the size of a value matters to a kernel that moves it.
template <typename Body>
void with_bits(DType dtype, Body&& body) {
  return dtype == DType::float32 ? body(uint32_t{}) : body(uint16_t{});
}

}  // namespace sparsepool
