"""sparsepool's stand-in under spconv's name. `spconv.pytorch` is `sparsepool.compat.spconv` itself."""

import sys

from sparsepool.compat import spconv as pytorch
from sparsepool.compat.spconv import (
    AddTable,
    ConcatTable,
    ConvAlgo,
    Identity,
    JoinTable,
    RemoveGrid,
    SparseConvTensor,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseModule,
    SparseSequential,
    ToDense,
    conv,
    modules,
)
from sparsepool.compat.spconv.v1 import (
    SparseConv2d,
    SparseConv3d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv2d,
    SubMConv3d,
)

from . import constants, core, utils

__version__ = "2.3.8"  # The release whose interface this is.
SPCONV_VERSION_NUMBERS = [2, 3, 8]

__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "constants",
    "conv",
    "core",
    "modules",
    "pytorch",
    "utils",
]

# Without these entries, an import would run each file a second time and make a second set of classes.
sys.modules.update({"spconv.pytorch": pytorch, "spconv.conv": conv, "spconv.modules": modules})
for _name in ("conv", "core", "functional", "identity", "modules", "ops", "pool", "tables", "utils"):
    sys.modules[f"spconv.pytorch.{_name}"] = getattr(pytorch, _name)
