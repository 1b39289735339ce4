import pytest
from rooms import QUICK, run, splits, write_rooms
from towns import TOWN, save, town

from sparsepool import segment


@pytest.fixture(scope="session")
def scannet(tmp_path_factory):
    return write_rooms(tmp_path_factory.mktemp("scannet"))


@pytest.fixture(scope="session")
def trained(scannet, tmp_path_factory):
    """A run on the rooms."""
    out = tmp_path_factory.mktemp("run")
    run("train", *splits(scannet), *QUICK, "--steps", 60, "--val-every", 30, "--out", out)
    return out


@pytest.fixture(scope="session")
def surveyed(tmp_path_factory):
    """A run on a town whose header names metres."""
    folder = tmp_path_factory.mktemp("surveyed")
    segment.train(save(folder / "town.las", town(0), "EPSG:2154"), out=folder / "run", steps=80, **TOWN)
    return folder / "run"
