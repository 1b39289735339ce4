"""The layers at the top of `spconv`, where release 1.x has them.

Programs for both releases try these first, so they are 2.x's layers and keep its weights. They add only what
2.x would refuse: 1.x's checkpoints, and one key for submanifold kernels of different shapes.
"""

from typing import Any

from sparsepool.compat.spconv import conv
from sparsepool.compat.spconv.core import SparseConvTensor, check_tensor, checked
from sparsepool.compat.spconv.modules import FUSIBLE
from sparsepool.functional.conv import convolve, kernel_size_of
from sparsepool.functional.routes import Route
from sparsepool.kernels.batch_norm import Norm


class _Release1(conv.SparseConvolution):
    _version = 2  # Marks the checkpoints that these layers save.

    def __init__(self, *args: Any, use_hash: bool = False, **kwargs: Any) -> None:
        """`use_hash` has no effect."""
        super().__init__(*args, **kwargs)
        if max(self.kernel_size) == 1 and not self.conv1x1:
            raise ValueError(
                f"kernel_size 1 ignores the stride {self.stride} in spconv 1.x, and obeys it in 2.x. "
                "Give it stride 1 for the former, or take the layer from spconv.pytorch for the latter."
            )
        self._register_load_state_dict_pre_hook(_reorder_old_weight, with_module=True)

    def _fused(
        self, input: SparseConvTensor, norm: Norm | None = None, residual: None = None, relu: bool = False
    ) -> SparseConvTensor:
        """In 1.x a key's first layer fixes its window. Later layers lay their first matrices over that."""
        check_tensor(input)
        first = input.indice_dict.get(self.indice_key)
        shares = self.subm and not self.conv1x1 and first is not None and first.is_subm
        if first is None or not shares or (first.ksize, first.dilation) == (self.kernel_size, self.dilation):
            return super()._fused(input, norm, residual, relu)
        x, window = checked(input, first._target), first._geometry
        kernel_size_of(x, self.weight, self.groups)
        matrices = self.weight.flatten(1, -2)
        if matrices.shape[1] < window.offsets:
            raise ValueError(
                f"indice_key {self.indice_key!r} belongs to a layer of size {first.ksize}, for which "
                f"this one's {self.kernel_size} has too few weights. Give it another key, or none."
            )
        weight = matrices[:, : window.offsets].unflatten(1, window.size)
        route = Route(x._sites, x._sites, window)
        out = convolve(x.features, weight, route, bias=self.bias, groups=self.groups, norm=norm, relu=relu)
        return self._in_place(input, route, out, first)


def _reorder_old_weight(
    layer: _Release1, state_dict: dict[str, Any], prefix: str, metadata: dict, *_: Any
) -> None:
    """From 1.x's `[*kernel, in, out]`."""
    old, ours = [*layer.kernel_size, layer.in_channels, layer.out_channels], layer.weight_shape
    weight = state_dict.get(key := prefix + "weight")
    if weight is None or list(weight.shape) != old:
        return
    if old != ours:
        state_dict[key] = weight.reshape(ours) if layer.conv1x1 else weight.movedim(-1, 0)
    elif weight.numel() > 1 and metadata.get("version") != layer._version:
        raise ValueError(
            f"{key} is {old}, which is its shape in spconv 1.x and in 2.x, in different orders. Take this "
            "layer from spconv.pytorch, and for 1.x load weight.movedim(-1, 0)."
        )


def _for_release_1(layer: type) -> type:
    FUSIBLE.add(kind := type(layer.__name__, (_Release1, layer), {"__module__": __name__}))
    return kind


SubMConv2d = _for_release_1(conv.SubMConv2d)
SubMConv3d = _for_release_1(conv.SubMConv3d)
SparseConv2d = _for_release_1(conv.SparseConv2d)
SparseConv3d = _for_release_1(conv.SparseConv3d)
SparseConvTranspose2d = _for_release_1(conv.SparseConvTranspose2d)
SparseConvTranspose3d = _for_release_1(conv.SparseConvTranspose3d)
SparseInverseConv2d = _for_release_1(conv.SparseInverseConv2d)
SparseInverseConv3d = _for_release_1(conv.SparseInverseConv3d)
