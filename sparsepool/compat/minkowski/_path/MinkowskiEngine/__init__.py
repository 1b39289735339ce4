"""sparsepool's stand-in under MinkowskiEngine's name and its sub-modules' paths."""

import sys

from sparsepool.compat import minkowski

# Programs take names from whichever of these happens to import them, so each is the whole package.
_PARTS = (
    "Broadcast", "ChannelwiseConvolution", "Common", "Convolution", "CoordinateManager", "Interpolation",
    "KernelGenerator", "Network", "Nonlinearity", "Normalization", "Ops", "Pooling", "Pruning",
    "SparseTensor", "Tensor", "TensorField", "Union",
)  # fmt: skip
_MODULES = {
    **{f"Minkowski{part}": minkowski for part in _PARTS},
    **{f"utils{part}": minkowski.utils for part in ("", ".collation", ".init", ".quantization")},
    "MinkowskiFunctional": minkowski.MinkowskiFunctional,
    "modules": minkowski.modules,
    "modules.resnet_block": minkowski.modules.resnet_block,
}

sys.modules[__name__] = minkowski
for _path, _module in _MODULES.items():
    sys.modules[f"{__name__}.{_path}"] = _module
    _parent, _, _name = f"{__name__}.{_path}".rpartition(".")
    vars(sys.modules[_parent]).setdefault(_name, _module)  # A layer of the same name comes first.
