"""Stored runs. Each file in `checkpoints` is a narrow network that the code of its format trained."""

import io
import os
import pickle
import shutil
import tarfile
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from rooms import CHECKPOINTS, room, run
from towns import TOWN_WORDS, save, town

from sparsepool import segment
from sparsepool.segment import checkpoints, runs, unpickling


@pytest.mark.parametrize("version", range(1, checkpoints.FORMAT + 1))
def test_checkpoint_of_each_format_still_labels_a_room(version):
    """These tell walls from floors and beds."""
    assert segment.evaluate(CHECKPOINTS / f"format{version}.pt", room(7))["accuracy"] > 0.9


def test_format_1_resumes_under_its_command_and_recipe(tmp_path):
    """It stopped at step 116, with a list of classes that a new run would refuse."""
    out, scan = tmp_path / "run", save(tmp_path / "town.las", town(0, trees=True))
    out.mkdir()
    before = runs.read(shutil.copy(CHECKPOINTS / "format1-unfinished.pt", out / runs.CHECKPOINT))
    run(
        "train", scan, *TOWN_WORDS, "--classes", "2,6", "--steps", 120, "--lr", 0.03, "--out", out, "--resume"
    )
    after = runs.read(out)
    assert (after.steps, after.recipe.slope, after.description.planes) == (120, 0, ())
    assert torch.equal(after.training["losses"][:116], before.training["losses"])
    assert after.training["losses"][116:].max() < 2 * before.training["losses"][-20:].max()
    assert segment.evaluate(out, town(1))["accuracy"] > 0.99


def test_format_1_fine_tunes_and_keeps_taking_the_zeros_that_it_trained_on(tmp_path):
    old, scan = CHECKPOINTS / "format1-no-returns.pt", replace(town(1), fields={})
    assert segment.evaluate(old, scan)["accuracy"] > 0.99
    assert segment.train(scan, scan, tmp_path, init=old, steps=3, lr=1e-4)["accuracy"] > 0.99


def test_format_1_takes_black_scans_only_if_it_trained_on_them():
    black = replace(scan := room(7), colors=np.zeros_like(scan.colors))
    assert segment.evaluate(CHECKPOINTS / "format1-black.pt", black)["accuracy"] > 0.8
    with pytest.raises(ValueError, match="it has no colors, or 0 throughout"):
        segment.evaluate(CHECKPOINTS / "format1.pt", black)


def test_reader_gives_what_torch_saved(tmp_path):
    table = torch.arange(24.0).view(4, 6)
    tensors = [
        table.T,
        table[1:, ::2],
        table[:0],
        torch.tensor(3),
        table.bfloat16(),
        table > 3,
        table[:1].expand(3, 6),
    ]
    state = torch.nn.BatchNorm1d(2).state_dict()
    torch.save({"tensors": tensors, "state": state, "plain": {1: (None, "a", 2.5)}}, tmp_path / "a.pt")
    found = unpickling.load(tmp_path / "a.pt")
    torch.testing.assert_close((found["tensors"], found["state"]), (tensors, state), rtol=0, atol=0)
    assert found["plain"] == {1: (None, "a", 2.5)} and found["state"]._metadata == state._metadata


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_checkpoint_runs_no_code(tmp_path):
    trap, path = Call(os.mkdir, (str(tmp_path / "ran"),)), tmp_path / "a.pt"
    torch.save({"format": 1, "weights": trap}, path)
    with pytest.raises(ValueError, match=r"no checkpoint .*mkdir"):
        runs.read(path)
    # A sound checkpoint behind a tar file, which torch before 2.6 would unpickle without any limit.
    with tarfile.open(path, "w") as archive:
        member = tarfile.TarInfo("storages")
        member.size = len(pickle.dumps(trap))
        archive.addfile(member, io.BytesIO(pickle.dumps(trap)))
    path.write_bytes(path.read_bytes() + (CHECKPOINTS / "format1.pt").read_bytes())
    assert runs.read(path).steps == 250 and not (tmp_path / "ran").exists()


def test_pickle_can_neither_write_to_a_tensor_nor_reach_past_its_bytes(tmp_path):
    path, (rebuild, arguments) = tmp_path / "a.pt", torch.zeros(4).__reduce_ex__(2)
    torch.save(Call(rebuild, arguments, None, None, iter([(0, 1.0)])), path)
    with pytest.raises(TypeError, match="item assignment"):
        unpickling.load(path)
    torch.save(torch.zeros(4), path)
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "b.pt", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])
    with pytest.raises(pickle.UnpicklingError, match="outside its storage"):
        unpickling.load(tmp_path / "b.pt")


def test_damaged_foreign_and_future_checkpoints_are_refused(tmp_path):
    path, whole = tmp_path / "a.pt", (CHECKPOINTS / "format1.pt").read_bytes()
    for content in (b"", whole[:-100], whole[:30_000] + bytes(200) + whole[30_200:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.pt: it is damaged"):
            segment.load(path)
    lacking = unpickling.load(CHECKPOINTS / "format2.pt")
    lacking["weights"].popitem()
    for content, cause in [
        ({"a": 1}, "no checkpoint"),
        ({"format": 1}, "no checkpoint"),
        (lacking, "damaged. Missing key"),
        ({"format": 99}, "is 99"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=rf"a\.pt: .*{cause}"):
            segment.load(path)


def test_no_flipped_byte_gives_a_traceback_or_other_weights(tmp_path):
    path, whole = tmp_path / "a.pt", (CHECKPOINTS / "format2.pt").read_bytes()
    expected = runs.read(CHECKPOINTS / "format2.pt").weights
    for place in np.r_[0:70:3, 70 : len(whole) : 4001, len(whole) - 200 : len(whole) : 3]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        try:
            torch.testing.assert_close(runs.read(path).weights, expected, rtol=0, atol=0)
        except ValueError as error:
            assert str(error).startswith(f"{path}: it is damaged")
