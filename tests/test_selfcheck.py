"""`sparsepool info --check` passes on good kernels, and fails on bad ones."""

import pytest
import torch
from marks import WHERE

from sparsepool import selfcheck
from sparsepool.kernels import backends
from sparsepool.segment.cli import main


@pytest.mark.parametrize("precision", selfcheck.TOLERANCE)
@pytest.mark.parametrize("name", WHERE)
def test_every_case_passes(name, precision):
    lines = []
    assert selfcheck.compare(torch.device(name), precision, lines.append), lines
    assert f"{len(selfcheck.CASES)} of {len(selfcheck.CASES)} checks passed" in lines[0]


def test_the_command_checks_and_times_each_device(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "CASES", {"stem": selfcheck.CASES["stem"]})
    assert main(["info", "--check"]) == 0
    printed = capsys.readouterr().out
    assert "torch: " in printed and "cpu, bfloat16: 1 of 1 checks passed" in printed
    assert "cpu, U-Net on" in printed


def one_value_off(tensor):
    wrong = tensor.clone()
    wrong[17, 3] += 1
    return wrong


def wrong_gradient(features):
    features.register_hook(one_value_off)
    return features


def crash(_):
    raise RuntimeError("an illegal instruction")


@pytest.mark.parametrize("fault", [one_value_off, wrong_gradient, lambda out: out * torch.nan, crash])
def test_a_fault_in_the_kernels_alone_fails_the_command_and_is_named(monkeypatch, capsys, fault):
    def call(layer, x):
        out = layer(x).features
        return out if backends.switches.portable else fault(out)

    good = selfcheck.CASES["batch norm"]
    monkeypatch.setattr(selfcheck, "CASES", {"faulty": selfcheck.Case(54, good.layer, call), "good": good})
    assert main(["info", "--check"]) == 1
    printed = capsys.readouterr().out
    for precision in "float32", "float16", "bfloat16":
        assert f"cpu, {precision}: FAILED faulty" in printed
        assert f"cpu, {precision}: 1 of 2 checks passed" in printed


def test_the_portable_path_is_not_reported_as_checked(capsys):
    with backends.switched(portable=True):
        assert main(["info", "--check"]) == 0
    printed = capsys.readouterr().out
    assert "cpu: not checked" in printed and "passed" not in printed
