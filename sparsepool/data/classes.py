"""Sets of classes, and those of the benchmarks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

LARGEST_ID = 2**31 - 2  # so that int32 has room for one more, which is no class
_LARGEST_TABLE = 65535  # Longer ids are searched for, which is slower.


@dataclass(frozen=True)
class Classes:
    """The classes that a model tells apart. Its output `i` is the data's class `ids[i]`."""

    ids: tuple[int, ...]
    names: tuple[str, ...]
    merged: tuple[tuple[int, int], ...] = ()  # a further id, and the one of `ids` that it counts as
    rest: int | None = None  # the one of `ids` that all other ids from 0 up count as

    def __post_init__(self) -> None:
        if (
            not self.ids
            or len(set(self.ids)) < len(self.ids)
            or not all(0 <= i <= LARGEST_ID for i in self.ids)
        ):
            raise ValueError(f"class ids must be different numbers from 0 to {LARGEST_ID}, got {self.ids}")
        if not all(0 <= further <= LARGEST_ID and main in self.ids for further, main in self.merged):
            raise ValueError(
                f"merged must pair an id from 0 to {LARGEST_ID} with one of {self.ids}, got {self.merged}"
            )
        if self.rest is not None and self.rest not in self.ids:
            raise ValueError(f"rest must be one of {self.ids} or None, got {self.rest}")
        if len(self.names) != len(self.ids):
            raise ValueError(
                f"names must have one entry for each of {len(self.ids)} ids, got {len(self.names)}"
            )

    def __len__(self) -> int:
        return len(self.ids)

    def index(self, labels: np.ndarray) -> np.ndarray:
        """Each label's place in `ids`, or -1 for a label that is none of the classes."""
        labels = np.asarray(labels)
        if labels.dtype.kind not in "iu":
            raise TypeError(f"labels must be integers, got {labels.dtype}")
        places = {number: place for place, number in enumerate(self.ids)}
        places |= {further: places[main] for further, main in self.merged}
        rest = -1 if self.rest is None else places[self.rest]
        labels = labels.astype(np.int64, copy=False)
        if max(places) <= _LARGEST_TABLE:
            table = np.full(max(places) + 3, rest)
            table[[*places, -1]] = [*places.values(), -1]
            return table[labels.clip(-1, max(places) + 1)]
        ids, found = np.array(sorted(places.items())).T
        nearest = np.searchsorted(ids[:-1], labels)
        return np.where(ids[nearest] == labels, found[nearest], np.where(labels < 0, -1, rest))


def _classes(names: dict[int, str], merged: dict[int, int]) -> Classes:
    return Classes(tuple(names), tuple(names.values()), tuple(merged.items()))


# fmt: off
SCANNET20 = _classes(
    {
        1: "wall", 2: "floor", 3: "cabinet", 4: "bed", 5: "chair", 6: "sofa", 7: "table", 8: "door",
        9: "window", 10: "bookshelf", 11: "picture", 12: "counter", 14: "desk", 16: "curtain",
        24: "refrigerator", 28: "shower curtain", 33: "toilet", 34: "sink", 36: "bathtub",
        39: "other furniture",
    },
    merged={},
)
SEMANTICKITTI = _classes(
    {
        10: "car", 11: "bicycle", 15: "motorcycle", 18: "truck", 20: "other-vehicle", 30: "person",
        31: "bicyclist", 32: "motorcyclist", 40: "road", 44: "parking", 48: "sidewalk", 49: "other-ground",
        50: "building", 51: "fence", 70: "vegetation", 71: "trunk", 72: "terrain", 80: "pole",
        81: "traffic-sign",
    },
    # Buses, rail vehicles, lane markings, and the moving form of each class.
    merged={13: 20, 16: 20, 60: 40, 252: 10, 253: 31, 254: 30, 255: 32, 256: 20, 257: 20, 258: 18, 259: 20},
)
SCANNET200 = _classes(
    {
        1: "wall", 2: "chair", 3: "floor", 4: "table", 5: "door", 6: "couch", 7: "cabinet", 8: "shelf",
        9: "desk", 10: "office chair", 11: "bed", 13: "pillow", 14: "sink", 15: "picture", 16: "window",
        17: "toilet", 18: "bookshelf", 19: "monitor", 21: "curtain", 22: "book", 23: "armchair",
        24: "coffee table", 26: "box", 27: "refrigerator", 28: "lamp", 29: "kitchen cabinet", 31: "towel",
        32: "clothes", 33: "tv", 34: "nightstand", 35: "counter", 36: "dresser", 38: "stool", 39: "cushion",
        40: "plant", 41: "ceiling", 42: "bathtub", 44: "end table", 45: "dining table", 46: "keyboard",
        47: "bag", 48: "backpack", 49: "toilet paper", 50: "printer", 51: "tv stand", 52: "whiteboard",
        54: "blanket", 55: "shower curtain", 56: "trash can", 57: "closet", 58: "stairs", 59: "microwave",
        62: "stove", 63: "shoe", 64: "computer tower", 65: "bottle", 66: "bin", 67: "ottoman", 68: "bench",
        69: "board", 70: "washing machine", 71: "mirror", 72: "copier", 73: "basket", 74: "sofa chair",
        75: "file cabinet", 76: "fan", 77: "laptop", 78: "shower", 79: "paper", 80: "person",
        82: "paper towel dispenser", 84: "oven", 86: "blinds", 87: "rack", 88: "plate", 89: "blackboard",
        90: "piano", 93: "suitcase", 95: "rail", 96: "radiator", 97: "recycling bin", 98: "container",
        99: "wardrobe", 100: "soap dispenser", 101: "telephone", 102: "bucket", 103: "clock", 104: "stand",
        105: "light", 106: "laundry basket", 107: "pipe", 110: "clothes dryer", 112: "guitar",
        115: "toilet paper holder", 116: "seat", 118: "speaker", 120: "column", 121: "bicycle", 122: "ladder",
        125: "bathroom stall", 128: "shower wall", 130: "cup", 131: "jacket", 132: "storage bin",
        134: "coffee maker", 136: "dishwasher", 138: "paper towel roll", 139: "machine", 140: "mat",
        141: "windowsill", 145: "bar", 148: "toaster", 154: "bulletin board", 155: "ironing board",
        156: "fireplace", 157: "soap dish", 159: "kitchen counter", 161: "doorframe",
        163: "toilet paper dispenser", 165: "mini fridge", 166: "fire extinguisher", 168: "ball", 169: "hat",
        170: "shower curtain rod", 177: "water cooler", 180: "paper cutter", 185: "tray", 188: "shower door",
        191: "pillar", 193: "ledge", 195: "toaster oven", 202: "mouse", 208: "toilet seat cover dispenser",
        213: "furniture", 214: "cart", 221: "storage container", 229: "scale", 230: "tissue box",
        232: "light switch", 233: "crate", 242: "power outlet", 250: "decoration", 261: "sign",
        264: "projector", 276: "closet door", 283: "vacuum cleaner", 286: "candle", 300: "plunger",
        304: "stuffed animal", 312: "headphones", 323: "dish rack", 325: "broom", 331: "guitar case",
        342: "range hood", 356: "dustpan", 370: "hair dryer", 392: "water bottle", 395: "handicap bar",
        399: "purse", 408: "vent", 417: "shower floor", 488: "water pitcher", 540: "mailbox", 562: "bowl",
        570: "paper bag", 572: "alarm clock", 581: "music stand", 609: "projector screen", 748: "divider",
        776: "laundry detergent", 1156: "bathroom counter", 1163: "object", 1164: "bathroom vanity",
        1165: "closet wall", 1166: "laundry hamper", 1167: "bathroom stall door", 1168: "ceiling light",
        1169: "trash bin", 1170: "dumbbell", 1171: "stair rail", 1172: "tube", 1173: "bathroom cabinet",
        1174: "cd case", 1175: "closet rod", 1176: "coffee kettle", 1178: "structure", 1179: "shower head",
        1180: "keyboard piano", 1181: "case of water bottles", 1182: "coat rack", 1183: "storage organizer",
        1184: "folded chair", 1185: "fire alarm", 1186: "power strip", 1187: "calendar", 1188: "poster",
        1189: "potted plant", 1190: "luggage", 1191: "mattress",
    },
    merged={},
)
S3DIS = _classes(
    {
        0: "ceiling", 1: "floor", 2: "wall", 3: "beam", 4: "column", 5: "window", 6: "door", 7: "table",
        8: "chair", 9: "sofa", 10: "bookcase", 11: "board", 12: "clutter",
    },
    merged={},
)
# By lidarseg's ids, in the challenge's order. Rigid buses count as bendy ones, and children, construction
# workers and police officers as adults.
NUSCENES = _classes(
    {
        9: "barrier", 14: "bicycle", 15: "bus", 17: "car", 18: "construction vehicle", 21: "motorcycle",
        2: "pedestrian", 12: "traffic cone", 22: "trailer", 23: "truck", 24: "driveable surface",
        25: "other flat", 26: "sidewalk", 27: "terrain", 28: "manmade", 30: "vegetation",
    },
    merged={16: 15, 3: 2, 4: 2, 6: 2},
)
SEMANTIC3D = _classes(
    {
        1: "man-made terrain", 2: "natural terrain", 3: "high vegetation", 4: "low vegetation",
        5: "buildings", 6: "hardscape", 7: "scanning artefacts", 8: "cars",
    },
    merged={},
)
DALES = _classes(
    {
        1: "ground", 2: "vegetation", 3: "cars", 4: "trucks", 5: "power lines", 6: "fences", 7: "poles",
        8: "buildings",
    },
    merged={},
)
# fmt: on

BENCHMARKS = {
    "scannet20": SCANNET20,
    "scannet200": SCANNET200,
    "s3dis": S3DIS,
    "semantickitti": SEMANTICKITTI,
    "nuscenes": NUSCENES,
    "semantic3d": SEMANTIC3D,
    "dales": DALES,
}
