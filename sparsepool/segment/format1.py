"""Checkpoints of format 1, brought to today's format as they are read."""

from typing import Any

from .scans import CHANNELS

_MINIMA = (4, 16, 64, 256)
_STEM = "network.stem.conv.weight"  # the first parameter, [out, *kernel, in]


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

    Zero normals give the first layer no gradient, and zero returns give it that of the channel of ones.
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
        if name in ("normals", "returns"):
            own, decay = (
                (each[channels] - each[0] * (name == "returns")).flatten() for each in (momentum, weight)
            )
            rest = own - decay * (own @ decay) / (decay @ decay)  # SGD's momentum holds the weight decay too.
            if rest.norm() < 1e-3 * momentum[0].norm():
                blank.append(name)
    return tuple(blank)
