"""`sparsepool.models.UNet`, layer for layer, as spconv's users write it."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

WIDTHS = (32, 64, 128, 256, 256, 128, 96, 96)
DEPTHS = (2, 3, 4, 6, 2, 2, 2, 2)


def build(
    spconv: ModuleType, in_channels: int = 6, classes: int = 20, stem: int = 5, norms: bool = True
) -> nn.Module:
    """`spconv` is `spconv.pytorch` or its stand-in. Without `norms` it is as if they were folded."""

    def unit(kind: type, cin: int, cout: int, *sizes: int, key: str | None, relu: bool = True) -> nn.Module:
        norm = nn.BatchNorm1d(cout, eps=1e-3, momentum=0.01) if norms else nn.Identity()
        return spconv.SparseSequential(
            kind(cin, cout, *sizes, bias=False, indice_key=key), norm, *[nn.ReLU()] * relu
        )

    class Residual(spconv.SparseModule):
        def __init__(self, cin: int, cout: int, key: str) -> None:
            super().__init__()
            self.first = unit(spconv.SubMConv3d, cin, cout, 3, key=key)
            self.second = unit(spconv.SubMConv3d, cout, cout, 3, key=key, relu=False)
            self.shortcut = (
                None if cin == cout else unit(spconv.SubMConv3d, cin, cout, 1, key=None, relu=False)
            )

        def forward(self, x: Any) -> Any:
            y = self.second(self.first(x))
            shortcut = x if self.shortcut is None else self.shortcut(x)
            return y.replace_feature(torch.relu(y.features + shortcut.features))

    def stage(cin: int, cout: int, depth: int, key: str) -> nn.Module:
        return spconv.SparseSequential(*(Residual(cout if i else cin, cout, key) for i in range(depth)))

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = unit(spconv.SubMConv3d, in_channels, 32, stem, key="stem")
            self.down, self.encoder, self.up, self.decoder = (nn.ModuleList() for _ in range(4))
            inputs = (32, *WIDTHS)
            for level in range(4):
                self.down.append(
                    unit(spconv.SparseConv3d, inputs[level], WIDTHS[level], 2, 2, key=f"down{level}")
                )
                self.encoder.append(stage(WIDTHS[level], WIDTHS[level], DEPTHS[level], f"level{level + 1}"))
            for i, level in zip(range(4, 8), (3, 2, 1, 0), strict=True):
                self.up.append(unit(spconv.SparseInverseConv3d, inputs[i], WIDTHS[i], 2, key=f"down{level}"))
                self.decoder.append(stage(WIDTHS[i] + inputs[level], WIDTHS[i], DEPTHS[i], f"level{level}"))
            self.head = nn.Linear(WIDTHS[-1], classes)

        def forward(
            self, features: Tensor, coords: Tensor, spatial_shape: list[int], batch_size: int
        ) -> Tensor:
            x, skips = self.stem(spconv.SparseConvTensor(features, coords, spatial_shape, batch_size)), []
            for down, encoder in zip(self.down, self.encoder, strict=True):
                skips.append(x)
                x = encoder(down(x))
            for up, decoder in zip(self.up, self.decoder, strict=True):
                x = up(x)
                x = decoder(x.replace_feature(torch.cat([x.features, skips.pop().features], dim=1)))
            return self.head(x.features)

    return UNet()
