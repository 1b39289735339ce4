"""What a new run takes over from the model that it starts from."""

from dataclasses import replace

import torch

from sparsepool.data import Classes, Units

from .labelling import fit_scan
from .recipe import Builder
from .scans import Scan
from .segmenter import Segmenter
from .units import conversion


def same_voxel_size(source: Segmenter, scan: Scan, unit: float | None) -> float:
    """The length of its voxels in `unit`, which is that of a new run on scans like this one."""
    units = Units(unit, unit) if unit else None
    scan = scan._replace(points=scan.points * conversion(scan.units, unit), units=units)
    return source.description.voxel_size / float(fit_scan(source, scan).scale[0])


def take_over(model: Segmenter, source: Segmenter, builder: Builder | None) -> None:
    """All of another model's weights, but of its head only the entries for classes that both have."""
    theirs, ours = source.description.classes.ids, model.description.classes.ids
    # The head is what grows in a network with one class more.
    more = Classes(tuple(range(len(ours) + 1)), ("",) * (len(ours) + 1))
    wider = Segmenter(replace(model.description, classes=more), builder).state_dict()
    weights = source.state_dict()
    for name, fresh in model.state_dict().items():
        for axis in range(fresh.ndim):
            if fresh.shape[axis] == len(ours) != wider[name].shape[axis]:
                old, new = weights[name].unbind(axis), fresh.unbind(axis)
                if new[0].shape == old[0].shape:
                    entries = [
                        old[theirs.index(i)] if i in theirs else new[place] for place, i in enumerate(ours)
                    ]
                    weights[name] = torch.stack(entries, axis)
        if weights[name].shape != fresh.shape:
            weights[name] = fresh
    model.load_state_dict(weights)
