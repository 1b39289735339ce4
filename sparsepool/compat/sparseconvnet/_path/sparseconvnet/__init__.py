"""sparsepool's stand-in under SparseConvNet's name: the same module, so there is one pair of counters."""

import sys

from sparsepool.compat import sparseconvnet
from sparsepool.compat.sparseconvnet import utils

sys.modules[__name__] = sparseconvnet
sys.modules[f"{__name__}.utils"] = utils
