// What pooling decides in the same way on every device.
#pragma once

#include "interface/pooling.h"

namespace sparsepool {

// NaN beats every number, and a tie stays with the earlier offset.
HOST_DEVICE bool beats(float value, float best) { return !(value <= best) & (best == best); }

}  // namespace sparsepool
