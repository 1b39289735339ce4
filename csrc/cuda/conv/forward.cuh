// The three convolution kernels. Each reads `weight` as [out_channels, offsets, parts, pitch] of the
// features' type, ready for the target's unit. There is one part, or for split TF32 the big and then the
// small.
#pragma once

#include "cuda/conv/heuristics.cuh"

namespace sparsepool {

void conv_with_wgmma(const ConvArgs& args, const Target& target, const Launch& launch);
void conv_with_mma(const ConvArgs& args, Target target, const Launch& launch);
void conv_narrow(const ConvArgs& args, const Target& target, const Launch& launch);

}  // namespace sparsepool
