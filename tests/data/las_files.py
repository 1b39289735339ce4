"""LAS written and parsed from the ASPRS tables, so that laspy is not its own judge."""

import struct

import numpy as np

ROW_BYTES = {0: 20, 1: 28, 4: 57, 6: 30, 9: 59}


def vlr(user, number, body, description=b""):
    return struct.pack("<H16sHH32s", 0, user, number, len(body), description) + body


def descriptor(name, kind, code="q", no_data=None, span=None, scale=None):
    options = (no_data is not None) | (6 if span else 0) | (8 if scale else 0)
    numbers = struct.pack("<" + f"{code}16x" * 3 + "d16x", no_data or 0, *(span or (0, 0)), scale or 0)
    return struct.pack("<2xBB32s4x", kind, options, name) + numbers + bytes(56)


def extra_bytes(*descriptors):
    return vlr(b"LASF_Spec", 4, b"".join(descriptors))


def geo_keys(keys):
    rows = [(1, 1, 0, len(keys)), *((key, 0, 1, value) for key, value in keys.items())]
    return vlr(b"LASF_Projection", 34735, np.array(rows, "<u2").tobytes())


def wkt(text):
    return vlr(b"LASF_Projection", 2112, text.encode() + b"\0")


def las_bytes(minor=2, form=1, count=6, *, vlrs=(), extra=None, software=b"test", waves=b""):
    """Points of class 1, each the first of one return."""
    ints = np.random.default_rng(count).integers(0, 900, (count, 3)).astype("<i4")
    rows = np.zeros((count, ROW_BYTES[form]), np.uint8)
    rows[:, :12] = ints.view(np.uint8)
    rows[:, 14], rows[:, 16 if form >= 6 else 15] = 0x11 if form >= 6 else 0x09, 1
    if extra is not None:
        rows = np.hstack([rows, np.frombuffer(extra.tobytes(), np.uint8).reshape(count, -1)])
    size = {3: 235, 4: 375}.get(minor, 227)
    before = b"".join(vlrs) + (b"\xdd\xcc" if minor == 0 else b"")
    start, legacy = size + len(before), 0 if form >= 6 else count
    waves_start = start + rows.size if waves else 0
    head = struct.pack("<4sHH16xBB32x32sHH", b"LASF", 0, 2 if waves else 0, 1, minor, software, 1, 2020)
    head += struct.pack("<HIIBHII16x", size, start, len(vlrs), form, rows.shape[1], legacy, legacy)
    head += struct.pack("<3d24x6d", *[0.01] * 3, *(np.c_[ints.max(0), ints.min(0)].ravel() * 0.01))
    head += struct.pack("<Q", waves_start) * (minor >= 3)
    head += struct.pack("<QIQQ112x", waves_start, bool(waves), count, count) * (minor >= 4)
    tail = struct.pack("<H16sHQ32x", 0, b"LASF_Spec", 65535, len(waves)) + waves if waves else b""
    return head + before + rows.tobytes() + tail


def point_rows(content, count):
    start, _, _, size = struct.unpack_from("<IIBH", content, 96)
    return np.frombuffer(content, np.uint8, count * size, start).reshape(count, size)
