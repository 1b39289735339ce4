import gc
import os
from pathlib import Path

import pytest
import torch

from sparsepool.kernels import backends

# Each way to compute: the device, and the switches that select it there.
PATHS = {
    "portable": ("cpu", {"portable": True}),
    "cpu": ("cpu", {}),
    "cuda": ("cuda", {}),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; select with -m gpu")
    config.addinivalue_line("markers", "large: too much work for racecheck, which follows every shared byte")


def pytest_collection_finish():
    """The collector would take a tenth of the time of torch's tracers, which make millions of objects."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(params=["portable", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the portable path, the CPU kernels and the CUDA kernels."""
    name, switches = PATHS[request.param]
    with backends.switched(**switches):
        if not backends.switches.portable:
            assert backends.serves(torch.empty(0, device=name)), "the kernels are not built"
        yield torch.device(name)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=lambda dtype: str(dtype)[6:])
def dtype(request):
    return request.param


@pytest.fixture
def allow_tf32():
    """Sets torch's flag for one test. It is no real attribute, so monkeypatch cannot put it back."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    yield lambda allowed: setattr(matmul, "allow_tf32", allowed)
    matmul.allow_tf32 = before


@pytest.fixture
def real_data():
    """The folder of real scans, which are not ours to distribute."""
    if "SPARSEPOOL_DATA" not in os.environ:
        pytest.skip("set SPARSEPOOL_DATA to a folder of real scans")
    return Path(os.environ["SPARSEPOOL_DATA"])
