"""Four points in the layouts of several data sets."""

import json

import numpy as np
import pye57
from sample_files import save, scatter

POINTS, COLORS = scatter(4), np.uint8([[255, 0, 51], [0, 102, 0], [1, 2, 3], [9, 9, 9]])


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.tobytes() if isinstance(content, np.ndarray) else content
    return save(
        path.parent, path.name, json.dumps(content, indent=0) if isinstance(content, list | dict) else content
    )


def pointcept(folder, **arrays):
    folder.mkdir(parents=True)
    for name, array in {"coord": POINTS, **arrays}.items():
        np.save(folder / name, array)
    return folder


def nuscenes(root):
    """Two key frames of two scenes, a sweep between them, and a radar."""
    files = [
        f"{kind}/LIDAR_TOP/drive__LIDAR_TOP__{i}.pcd.bin"
        for i, kind in enumerate(["samples"] * 2 + ["sweeps"])
    ]
    for file in files:
        put(root / file, np.c_[POINTS, np.ones((4, 2))].astype("<f4"))
    put(root / "samples/RADAR_FRONT/drive.pcd", "")
    for i, labels in enumerate([[17, 3, 16, 31], [24, 24, 30, 0]]):
        put(root / f"lidarseg/v1.0-mini/t{i}_lidarseg.bin", np.uint8(labels))
    tables = {
        "sample_data": [
            {"token": f"t{i}", "sample_token": f"s{i % 2}", "filename": f} for i, f in enumerate(files)
        ],
        "lidarseg": [
            {"sample_data_token": f"t{i}", "filename": f"lidarseg/v1.0-mini/t{i}_lidarseg.bin"}
            for i in (1, 0)
        ],
        "sample": [{"token": f"s{i}", "scene_token": f"c{i}"} for i in (0, 1)],
        "scene": [{"token": f"c{i}", "name": f"scene-006{i}"} for i in (0, 1)],
    }
    for name, rows in tables.items():
        put(root / f"v1.0-mini/{name}.json", rows)
    return [root / file for file in files]


def e57(path):
    """Two stations, of which the second is turned a quarter about z and has a missing return."""
    scan = {f"cartesian{axis}": values for axis, values in zip("XYZ", POINTS.T.astype(float), strict=True)}
    scan |= {f"color{name}": values for name, values in zip(("Red", "Green", "Blue"), COLORS.T, strict=True)}
    scan["intensity"] = np.float32([0, 0.25, 0.5, 1])
    with pye57.E57(str(path), "w") as file:
        file.write_scan_raw(scan)
        pose = {"rotation": np.array([1, 0, 0, 1]) / np.sqrt(2), "translation": np.array([6e2, 0, 1])}
        file.write_scan_raw(scan | {"cartesianInvalidState": np.int8([0, 2, 0, 0])}, **pose)
    return path
