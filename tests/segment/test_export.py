"""The exported file, in ONNX Runtime, against `predict`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from rooms import CHECKPOINTS, refusal, run
from test_python import OWN, own_network
from towns import joined, moved, rows_of, town

from sparsepool import segment

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytest.importorskip("torch", minversion="2.11")


def assert_agrees(path, model, *clouds):
    session = onnxruntime.InferenceSession(path)
    ids = np.array(json.loads(session.get_modelmeta().custom_metadata_map["class_ids"]))
    for cloud in clouds:
        arrays = {name: values.astype(np.float32) for name, values in cloud.fields.items()} | vars(cloud)
        (found,) = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
        np.testing.assert_allclose(found, model.probabilities(cloud), rtol=0, atol=1e-3)
        assert np.array_equal(ids[found.argmax(1)], model.predict(cloud))


def test_run_with_own_network_and_every_kind_of_input(tmp_path):
    def rich(cloud):
        rng = np.random.default_rng(0)
        colors, normals = rng.random((2, len(cloud), 3), np.float32)
        nir = np.where(rng.random(len(cloud)) < 0.01, np.nan, rng.normal(900, 99, len(cloud)))
        return replace(cloud, colors=colors, normals=normals, fields=cloud.fields | {"nir": nir})

    inputs = "colors,normals,intensity,returns,nir"
    segment.train(rich(town(0)), out=tmp_path, inputs=inputs, steps=30, **OWN | {"model": own_network})
    path = segment.export(tmp_path, tmp_path / "a.onnx", model=own_network)
    stray = moved(rows_of(town(1), [0]), shift=[0, 0, -30])
    clouds = joined(stray, town(1, 6000)), rows_of(town(2), [0, 1]), rows_of(town(2), [0])
    assert_agrees(path, segment.load(tmp_path, model=own_network), *map(rich, clouds))


@pytest.mark.filterwarnings("ignore:.*is unfinished")
def test_unet_of_format_1_on_another_sensor(tmp_path, capsys):
    old, cloud = CHECKPOINTS / "format1-unfinished.pt", town(1)
    command = ["export", old, "--out", tmp_path / "a.onnx"]
    run(*command)
    assert_agrees(
        tmp_path / "a.onnx", segment.load(old), cloud, replace(cloud, intensity=cloud.intensity * 16)
    )
    assert "Add --overwrite" in refusal(capsys, *command)
