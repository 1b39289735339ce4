// The kernels read rows 16 bytes at a time. Rows of another length, or at another address, are copied first.
#pragma once

#include "cuda/launch.cuh"
#include "interface/conv.h"

namespace sparsepool {

// Afterwards `matrix` starts on a multiple of 16 bytes, and zeros fill its `pitch` up to a multiple of 8.
void pad(const void*& matrix, int& pitch, int64_t rows, DType dtype, const Launch& launch);

template <typename Args>
void pad_features(Args& args, const Launch& launch) {
  args.pitch -= args.tail.pitch;
  pad(args.features, args.pitch, args.rows, args.dtype, launch);
  pad(args.tail.features, args.tail.pitch, args.rows, args.dtype, launch);
  args.pitch += args.tail.pitch;
}

}  // namespace sparsepool
