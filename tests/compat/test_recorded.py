"""The stand-ins against what MinkowskiEngine 0.5.4 and SparseConvNet gave for the programs in chains.py."""

import chains
import numpy as np
import pytest
import torch

from sparsepool.compat import minkowski, sparseconvnet

STAND_INS = {"MinkowskiEngine": minkowski, "sparseconvnet": sparseconvnet}
CASES = [
    pytest.param(STAND_INS[name], program, seed, id=f"{program.__name__}-{seed}")
    for name, programs in chains.PROGRAMS.items()
    for program, seeds in programs.items()
    for seed in range(seeds)
]


@pytest.fixture(autouse=True)
def without_counters():
    yield
    for name in "forward_pass_multiplyAdd_count", "forward_pass_hidden_states":
        vars(sparseconvnet).pop(name, None)


@pytest.mark.parametrize(("library", "program", "seed"), CASES)
def test_a_program_gives_what_the_library_gave(device, library, program, seed):
    found = program(library, seed, device)
    with np.load(chains.RECORDED / f"{program.__name__}.npz") as file:
        recorded = {key.split(" ", 1)[1]: file[key] for key in file if key.startswith(f"{seed} ")}
    assert found.keys() == recorded.keys()
    for name, expected in recorded.items():
        actual, expected = found[name].detach().cpu(), torch.from_numpy(expected)
        # The record is itself float32, after up to thirty layers.
        tolerance = 1e-4 * expected.abs().max().item() if expected.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)
