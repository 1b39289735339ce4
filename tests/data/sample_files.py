"""One small cloud in every format, and ways to make others."""

import struct

import laspy
import lzf
import numpy as np

from sparsepool.data import Classes, read
from sparsepool.data.writing import write_labels

POINTS = np.array([[1.5, 2, 3], [4, -5.25, 6], [7, 8, 9.75]])
COLORS = np.array([[255, 0, 51], [0, 102, 0], [1, 2, 3]], np.uint8)
LABELS = np.array([2, 6, 2])
TABLE = np.column_stack([POINTS, COLORS, LABELS])
CSV = "x,y,z,red,green,blue,label\n" + "".join(",".join(f"{v:g}" for v in row) + "\n" for row in TABLE)
ROWS = CSV.split("\n", 1)[1].replace(",", " ")


def ply(encoding, faces=((0, 1, 2), (0, 1, 2, 1))):
    """Faces of two sizes come first, so the reader must walk them to find the vertices."""
    header = (
        f"ply\nformat {encoding} 1.0\nelement face {len(faces)}\nproperty list uchar int vertex_indices\n"
    )
    header += "element vertex 3\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += (
        "".join(f"property uchar {name}\n" for name in ("red", "green", "blue", "label")) + "end_header\n"
    )
    if encoding == "ascii":
        return (header + "".join(f"{len(f)} {' '.join(map(str, f))}\n" for f in faces) + ROWS).encode()
    order = "<" if "little" in encoding else ">"
    body = [struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces]
    body += [struct.pack(f"{order}3f4B", *row[:3], *row[3:].astype(int)) for row in TABLE]
    return header.encode() + b"".join(body)


def pcd(encoding):
    header = "# .PCD\nVERSION .7\nFIELDS x y z rgb label\nSIZE 4 4 4 4 4\nTYPE F F F U U\nCOUNT 1 1 1 1 1\n"
    header += f"WIDTH 3\nHEIGHT 1\nPOINTS 3\nDATA {encoding}\n"
    columns = [*POINTS.T.astype("<f4"), (COLORS @ [65536, 256, 1]).astype("<u4"), LABELS.astype("<u4")]
    if encoding == "ascii":
        return (
            header + "".join(" ".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))
        ).encode()
    if encoding == "binary":
        return header.encode() + np.rec.fromarrays(columns).tobytes()
    packed = lzf.compress(b"".join(column.tobytes() for column in columns), 100)
    return header.encode() + struct.pack("<II", len(packed), 60) + packed


def las(path):
    data = laspy.LasData(laspy.LasHeader(version="1.2", point_format=3))
    data.x, data.y, data.z = POINTS.T
    data.red, data.green, data.blue = COLORS.T.astype(np.uint16) * 257
    data.classification = LABELS
    data.write(path)


FILES = {
    "text.ply": ply("ascii"),
    "little.ply": ply("binary_little_endian"),
    "triangles.ply": ply("binary_little_endian", [(0, 1, 2)] * 3),
    "big.ply": ply("binary_big_endian"),
    "text.pcd": pcd("ascii"),
    "binary.pcd": pcd("binary"),
    "compressed.pcd": pcd("binary_compressed"),
    "scan.las": las,
    "scan.laz": las,
    "table.npy": lambda path: np.save(path, TABLE),
    "table.csv": CSV.encode(),
}
AS_PEOPLE_SAVE_THEM = {
    "CAPITALS.CSV": CSV.upper().encode(),
    "mark.csv": CSV.encode("utf-8-sig"),
    "wide.txt": CSV.replace(",", "\t").encode("utf-16"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "german.csv": CSV.replace(",", ";").replace(".", ",").encode(),
    "title.csv": ("Relevé 12, north wing\n\n" + CSV).encode("latin-1"),
    "axes_in_title.csv": ("Hall 2 as x y z in metres\n\n" + CSV).encode(),
    "dated.csv": CSV.replace(",", ";").replace(".", ",").replace("\n", ";25.12.2026\n").encode(),
    "remarks.txt": CSV.replace(",", "\t").replace("\n", "\twet, dark\n").encode(),
    "blank.csv": CSV.replace("\n", "\n\n,,,\n").encode(),
    "trailing.csv": CSV.replace("\n", ",\n").encode(),
    "order.csv": "\n".join(",".join(line.split(",")[::-1]) for line in CSV.split()).encode(),
    "named_rows.csv": "\n".join(f'"a, b",{line}' for line in CSV.split()).encode(),
    "units.txt": ("//X (m) Y (m) Z (m) R G B scalar_Classification\n" + ROWS).encode(),
    "units_row.csv": CSV.replace("\n", "\nm,m,m,-,-,-,\n", 1).encode(),
    "dashes_row.csv": CSV.replace("\n", "\n-,-,-,-,-,-,-\n", 1).encode(),
    "japanese.csv": ("測量 第一工区\n" + CSV).encode("cp932"),
    "cloudcompare.txt": ("//X Y Z Rf Gf Bf Label\n" + ROWS).encode(),
    "pandas_index.csv": "".join(
        f"{i - 1 if i else ''},{row}\n" for i, row in enumerate(CSV.split())
    ).encode(),
    "windows.PLY": b"\xef\xbb\xbf" + ply("ascii").replace(b"\n", b"\r\n\r\n"),
    "old_mac.pcd": pcd("ascii").replace(b"\n", b"\r"),
    "powershell.ply": ply("ascii").decode().encode("utf-16"),
    "windows.PCD": b"\xef\xbb\xbf" + pcd("ascii").replace(b"\n", b"\r\n\r\n"),
}


def save(folder, name, content):
    path = folder / name
    if callable(content):
        content(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def scatter(count, seed=0):
    return (np.random.default_rng(seed).random((count, 3)) * (8, 6, 3)).astype(np.float32)


def ply_of(columns, element="vertex", faces=()):
    """A binary file with these columns."""
    kinds = {"f4": "float", "f8": "double", "i1": "char", "u1": "uchar", "i4": "int", "u4": "uint"}
    rows = np.rec.fromarrays(list(columns.values()))
    lines = ["ply", "format binary_little_endian 1.0", f"element {element} {len(rows)}"]
    lines += [f"property {kinds[values.dtype.str[1:]]} {name}" for name, values in columns.items()]
    lines += [f"element face {len(faces)}", "property list uchar int vertex_indices"] * bool(faces)
    packed = b"".join(struct.pack(f"<B{len(face)}i", len(face), *face) for face in faces)
    return "\n".join([*lines, "end_header\n"]).encode() + rows.tobytes() + packed


def axes(points):
    return dict(zip("xyz", points.T, strict=True))


def classes_of(*ids):
    return Classes(tuple(map(int, ids)), tuple(map(str, ids)))


def label(source, path, labels, **options):
    """Write these labels as a model of just these classes would. Every class is painted red."""
    classes = classes_of(*dict.fromkeys(labels))
    colors = np.tile([1.0, 0, 0], (len(classes), 1))
    write_labels(path, source, read(source), np.array(labels), classes, colors=colors, **options)
    return path


def with_views(encoding, counts):
    """Vertices as photogrammetry writes them, with the cameras that see each."""
    header = f"ply\nformat {encoding} 1.0\nelement vertex 3\nproperty float x\nproperty float y\n"
    header += (
        "property list ushort uint views\nproperty float z\nproperty list uchar double weights\nend_header\n"
    )
    rows = [(i, 2 * i, n, *range(n), 0.5, n, *[0.25] * n) for i, n in enumerate(counts)]
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row)) + "\n" for row in rows)
    order = "<" if "little" in encoding else ">"
    return header.encode() + b"".join(struct.pack(f"{order}2fH{r[2]}IfB{r[2]}d", *r) for r in rows)
