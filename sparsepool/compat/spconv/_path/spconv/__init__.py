"""sparsepool's stand-in under spconv's name. `spconv.pytorch` is `sparsepool.compat.spconv` itself."""

import sys

from sparsepool.compat import spconv as pytorch
from sparsepool.compat.spconv import ConvAlgo

from . import constants, core, utils

__version__ = "2.3.8"  # The release whose interface this is.
SPCONV_VERSION_NUMBERS = [2, 3, 8]

__all__ = ["ConvAlgo", "constants", "core", "pytorch", "utils"]

# Without these entries, an import would run each file a second time and make a second set of classes.
sys.modules["spconv.pytorch"] = pytorch
for _name in ("conv", "core", "functional", "identity", "modules", "ops", "pool", "tables", "utils"):
    sys.modules[f"spconv.pytorch.{_name}"] = getattr(pytorch, _name)
