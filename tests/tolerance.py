import torch

# The greatest error allowed, as a share of the greatest expected value: a few roundings of the type.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def assert_close(actual, expected, dtype=None):
    """Compare with a float64 reference, within the tolerance of `dtype` (by default that of `actual`)."""
    tolerance = TOLERANCE[dtype or actual.dtype]
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    # An infinity must be matched, and must not widen the tolerance of the other values.
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
