// The point-wise spatial attention mask, which moves values between two layouts and fills the rest with 0.
//
//   masks      [batch, mask_height, mask_width, height, width]
//   attention  [batch, height, width, height, width]
#pragma once

#include "interface/types.h"

namespace sparsepool {

// Nothing is empty, and a map has under 2^31 positions.
struct PsaMaskArgs {
  const void* from;  // the masks, or with `backward` the attention's gradient
  DType dtype;
  int64_t batch;
  int height, width, mask_height, mask_width;
  bool distribute;  // or else collect
  bool backward;
  void* out;  // in the other layout
};
void psa_mask(const PsaMaskArgs& args, const Launch& launch);

}  // namespace sparsepool
