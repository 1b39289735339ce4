import importlib.metadata

import pytest
import torch


@pytest.fixture
def oracle(monkeypatch):
    """`spconv.pytorch` from spconv's CPU build, on one thread: with more, its sums race."""
    try:
        importlib.metadata.distribution("spconv")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the CPU build of spconv")
    import spconv.pytorch.utils

    if spconv.pytorch.__name__ != "spconv.pytorch":
        pytest.skip("the stand-in is enabled in this environment, and hides spconv")
    # Its backward asks for a CUDA stream even on the CPU.
    monkeypatch.setattr(spconv.pytorch.ops, "get_current_stream", lambda: 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield spconv.pytorch
    torch.set_num_threads(threads)
