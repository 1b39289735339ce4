// The three convolution kernels. Each reads `weight` as [out_channels, offsets, pitch] of the features' type.
#pragma once

#include "interface/conv.h"

namespace sparsepool {

void conv_with_wgmma(const ConvArgs& args, const Launch& launch);  // 16-bit types
void conv_with_mma(const ConvArgs& args, const Launch& launch);    // any type
void conv_narrow(const ConvArgs& args, const Launch& launch);  // 16-bit types, a pitch of 8, a plain table

}  // namespace sparsepool
