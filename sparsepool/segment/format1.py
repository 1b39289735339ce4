"""Checkpoints of format 1, brought to today's format as they are read."""

from typing import Any

from .scans import CHANNELS

_MINIMA = (4, 16, 64, 256)
_STEM = "network.stem.conv.weight"  # the first parameter, [out, *kernel, in]
# For an input that is 0: its features, and how far augmentation moves their gradient from that of a constant.
# Black gives up to a third, and colours that average under a tenth pass for it.
_WHEN_BLANK = {"normals": (0, 1e-3), "returns": (1, 1e-3), "colors": (-1, 0.5)}


def migrate(checkpoint: dict[str, Any]) -> None:
    described, identity = checkpoint["description"], checkpoint["training"]["identity"]
    checkpoint["weights"] = {
        name.replace("unet.", "network.", 1): values for name, values in checkpoint["weights"].items()
    }
    intensity_scale = described.pop("intensity_scale")
    described |= {
        "unit": None,
        "spacing": described["voxel_size"] / 2,
        "scales": {"intensity": intensity_scale} if "intensity" in described["inputs"] else {},
        "minima": _MINIMA,
        "planes": (),
        "offsets": False,
        "blank": _blank_inputs(checkpoint, intensity_scale),
    }
    identity["recipe"] |= {"unit": None, "slope": 0.0, "schedule": "cosine"}
    identity["digests"] = None
    checkpoint["training"]["val_digests"] = None


def _blank_inputs(checkpoint: dict[str, Any], intensity_scale: tuple[float, float]) -> tuple[str, ...]:
    """Format 1 took an input that was 0 throughout, and did not record that. The optimiser's state shows it.

    Its features are constant, so the first layer's gradient for them is a multiple of that for the ones.
    """
    inputs = checkpoint["description"]["inputs"]
    blank = ["intensity"] if "intensity" in inputs and tuple(intensity_scale) == (0, 1) else []
    state = checkpoint["training"].get("optimizer", {}).get("state", {}).get(0, {})
    if (momentum := state.get("exp_avg", state.get("momentum_buffer"))) is None:
        return tuple(blank)
    momentum, weight = (each.flatten(0, -2).T.double() for each in (momentum, checkpoint["weights"][_STEM]))
    start = 1 + len(_MINIMA)
    for name in inputs:
        channels = slice(start, start := start + CHANNELS[name])
        if name in _WHEN_BLANK:
            value, noise = _WHEN_BLANK[name]
            own, decay = ((each[channels] - each[0] * value).flatten() for each in (momentum, weight))
            rest = own - decay * (own @ decay) / (decay @ decay)  # SGD's momentum holds the weight decay too.
            if rest.norm() < noise * momentum[0].norm():
                blank.append(name)
    return tuple(blank)
