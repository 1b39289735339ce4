"""Reading what `torch.save` wrote, without `torch.load`.

Before torch 2.10, a crafted file can get past `weights_only=True`: by posing as the old tar format
(CVE-2025-32434), or by assigning to a tensor or misstating a storage's size (CVE-2026-24747). Here only the
zip format is read, the pickle never holds a real tensor, and each view is checked against its bytes.
"""

import pickle
import zipfile
from collections import OrderedDict
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import torch

_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128,
}  # fmt: skip


class _View(NamedTuple):
    """Stands for a tensor until the pickle has ended."""

    storage: tuple[Any, ...]  # "storage", the type's name, the zip entry's name, and more
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return name.removesuffix("Storage")
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")

    def persistent_load(self, storage: Any) -> Any:
        return storage


def load(path: Path) -> Any:
    """Tensors and plain values. Unlike torch, zipfile compares the checksums."""
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]

        def tensor(view: _View) -> torch.Tensor:
            _, kind, entry, *_ = view.storage
            data, dtype = bytearray(archive.read(f"{folder}/data/{entry}")), _DTYPES[kind]
            if 0 in view.shape:
                return torch.empty(view.shape, dtype=dtype)
            values = torch.frombuffer(data, dtype=dtype)
            last = view.offset + sum(
                (size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)
            )
            if min((view.offset, *view.shape, *view.strides)) < 0 or last >= len(values):
                raise pickle.UnpicklingError("a tensor reaches outside its storage")
            return values.as_strided(view.shape, view.strides, view.offset)

        def filled(value: Any) -> Any:
            if isinstance(value, _View):
                return tensor(value)
            if isinstance(value, dict):  # in place, to keep the versions of a state dict's modules
                value.update({key: filled(each) for key, each in value.items()})
            return type(value)(map(filled, value)) if isinstance(value, list | tuple) else value

        return filled(_Unpickler(BytesIO(archive.read(f"{folder}/data.pkl"))).load())
