import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run_demo(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(Path(__file__).parents[1] / "demos" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def last_number(text):
    return float(re.findall(r"[\d.]+", text)[-1])


def test_shape_classifier_learns(run_demo):
    assert last_number(run_demo("classify_shapes.py", "--steps", "100")) > 0.85


def test_tour_prints_the_pooling_table_and_reaches_the_points(run_demo):
    printed = run_demo("rulebook_tour.py")
    assert "[[4 0 1 2 3]\n [3 4 5 6 0]]" in printed
    assert last_number(printed) > 0
