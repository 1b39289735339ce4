"""The point-wise spatial attention mask of PSANet."""

from collections.abc import Sequence

from torch import Tensor, nn

from sparsepool.functional.psa_mask import check_options, psa_mask


class PSAMask(nn.Module):
    """From masks `[N, hm * wm, H, W]` to attention `[N, H * W, H, W]`. See `functional.psa_mask`."""

    def __init__(self, mode: str, mask_size: int | Sequence[int]) -> None:
        super().__init__()
        self.mode, self.mask_size = check_options(mode, mask_size)

    def forward(self, x: Tensor) -> Tensor:
        return psa_mask(x, self.mode, self.mask_size)

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}, mask_size={self.mask_size}"
