"""The `sparsepool` command: its options, and how it reports a mistake."""

import argparse
import math
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

import sparsepool
from sparsepool.data.writing import LABEL_SUFFIXES
from sparsepool.kernels.backends import describe

from .labelling import TILE_POINTS
from .recipe import DEFAULTS
from .scans import CHANNELS

_EXTRA = {"laspy", "lazrs", "lzf", "matplotlib", "tqdm"}
_DATA = "point-cloud files, data set folders and split files"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _run(args)
    except ModuleNotFoundError as error:
        if (name := str(error.name).partition(".")[0]) not in _EXTRA:
            raise
        return _fail(f"this needs {name}, from the extra 'segment': pip install 'sparsepool[segment]'")
    except (ValueError, OSError) as error:
        return _fail(str(error).strip().splitlines()[-1])  # A loading worker puts its traceback first.
    except torch.cuda.OutOfMemoryError:
        options = "--batch-size or --crop" if args.command == "train" else "--tile-points"
        return _fail(f"the GPU is out of memory. Lower {options}")
    except KeyboardInterrupt:
        _fail("interrupted" + (". Add --resume to carry on" if args.command == "train" else ""))
        return 130
    return 0


def _run(args: argparse.Namespace) -> None:
    if args.command == "info":
        versions = {
            "sparsepool": sparsepool.__version__,
            "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
            "torch": torch.__version__,
            "NumPy": np.__version__,
        }
        print("\n".join(f"{name}: {value}" for name, value in (versions | describe()).items()))
        return
    # These need the extra, and `info` and `--help` must work without it.
    from .commands import evaluate, predict, train
    from .demo import demo
    from .processes import joined

    command = {"train": train, "evaluate": evaluate, "predict": predict, "demo": demo}[args.command]
    with joined(args.device, args.precision) as process:
        command(args, process)


def _fail(message: str) -> int:
    print(f"sparsepool: {message}", file=sys.stderr)
    return 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("sparsepool", description="Segment point clouds with sparse convolutions.")
    parser.add_argument("--version", action="version", version=sparsepool.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # Without abbreviations, a new option cannot break a user's script.
        options = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name != "info":
            add = options.add_argument_group("device").add_argument
            add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
            add("--precision", choices=("float32", "bfloat16", "float16"), help="default: half on a GPU")
        return options

    _train_options(command("train", "train a U-Net on labelled scans"))

    add = _inference_options(command("evaluate", "score a run on labelled scans"))
    add("--json", action="store_true", help="print JSON instead of a table")

    add = _inference_options(command("predict", "label scans with a run"))
    add("--out", type=Path, required=True, help="a file for one scan, or a folder")
    add(
        "--format",
        type=lambda text: "." + text.lower().lstrip("."),
        choices=LABEL_SUFFIXES,
        help="of the files in a folder (default: the one that suits each scan)",
    )
    add("--picture", type=Path, metavar="FILE.png", help="draw the first scan")
    add("--overwrite", action="store_true", help="replace output files that exist")

    add = command("demo", "train on synthetic rooms and draw the result").add_argument
    add("--out", type=Path, default=Path("runs/demo"), metavar="RUN", help="default: %(default)s")
    add("--steps", type=_COUNT, default=300, metavar="N", help="default: %(default)s")

    command("info", "show the versions, the kernels built, and the path that each device takes")
    return parser


def _train_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", type=Path, metavar="DATA", help=_DATA)
    add("--val", nargs="+", action="extend", type=Path, metavar="DATA", help="scans to validate on")
    add("--out", type=Path, required=True, metavar="RUN", help="the folder for the checkpoint and reports")
    add("--init", type=Path, metavar="RUN", help="start from this run's weights")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="carry on the run in --out, or start it")
    existing("--overwrite", action="store_true", help="replace the run in --out")

    group = parser.add_argument_group("recipe", "Defaults are those of small, then those of unet34.")

    def choice(name: str, summary: str, **options: Any) -> None:
        defaults = (getattr(DEFAULTS[model], name.replace("-", "_")) for model in ("small", "unet34"))
        shown = dict.fromkeys("from the data" if value is None else str(value) for value in defaults)
        group.add_argument(f"--{name}", help=f"{summary} ({'; '.join(shown)})", **options)

    group.add_argument("--model", choices=list(DEFAULTS), help="the U-Net's size (small)")
    choice("classes", "scannet20, semantickitti, or ids such as 2,6 or 2=ground,6=roof")
    choice("inputs", f"none, or some of {','.join(CHANNELS)}", type=_inputs)
    choice("voxel-size", "in the unit of the coordinates", type=_POSITIVE, metavar="SIZE")
    choice("steps", "batches to train on", type=_COUNT, metavar="N")
    choice("batch-size", "scans in a step, over all processes", type=_COUNT, metavar="N")
    choice("crop", "the most points taken from a scan at once", type=_COUNT, metavar="N")
    choice("augment", "elastic also tilts, scales and bends", choices=("none", "upright", "elastic"))
    choice("mix", "the share of steps that overlay scans in pairs", type=_SHARE, metavar="SHARE")
    choice("loss", "over the points", choices=("focal", "cross-entropy"))
    choice("class-weights", "none, balanced, or a number for each class", metavar="WEIGHTS")
    choice("optimizer", "sgd has Nesterov momentum", choices=("adamw", "sgd"))
    choice("lr", "the peak learning rate", type=_POSITIVE)
    choice("weight-decay", "of all weights", type=_AMOUNT, metavar="RATE")
    choice("seed", "of the weights, the order and the augmentation", type=_WHOLE, metavar="N")

    add = parser.add_argument_group("pace", "These leave the weights as they are.").add_argument
    add("--workers", type=_WHOLE, metavar="N", help="loading processes (up to 12 with a GPU, else 0)")
    add("--cache", type=_AMOUNT, default=2, metavar="GB", help="scans to keep in memory (%(default)s)")
    add("--val-every", type=_COUNT, metavar="STEPS", help="(a tenth of the run, at least 100)")
    add("--save-every", type=_AMOUNT, default=120, metavar="SECONDS", help="(%(default)s)")


def _inference_options(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, or its checkpoint")
    add("data", nargs="+", type=Path, metavar="DATA", help=_DATA)
    add("--votes", type=_COUNT, default=1, metavar="N", help="average over N turns of each scan")
    add(
        "--tile-points",
        type=_number(int, "a whole number from 1000 up", lambda value: value >= 1000),
        default=TILE_POINTS,
        metavar="N",
        help="label larger scans in overlapping tiles (default: %(default)s)",
    )
    return add


def _number(kind: type, expected: str, fits: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if fits(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


_COUNT = _number(int, "a whole number from 1 up", lambda value: 1 <= value < 2**31)
_WHOLE = _number(int, "a whole number from 0 up", lambda value: 0 <= value < 2**63)
_POSITIVE = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
_AMOUNT = _number(float, "a number from 0 up", lambda value: 0 <= value < math.inf)
_SHARE = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)


def _inputs(text: str) -> tuple[str, ...]:
    names = {name.strip() for name in text.split(",")} - {"none"}
    if not names <= CHANNELS.keys():
        raise argparse.ArgumentTypeError(f"expected none, or some of {','.join(CHANNELS)}; got {text!r}")
    return tuple(name for name in CHANNELS if name in names)
