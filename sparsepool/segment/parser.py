"""The command line, made from the declared options."""

import argparse
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn

import sparsepool

from .options import flag, parse_value, sources, switch
from .recipe import UNET34, Recipe
from .settings import OPTIONS

_SUMMARIES = {
    "train": "train a network on labelled scans",
    "evaluate": "score a run on labelled scans",
    "predict": "label scans with a run",
    "export": "write a run's model as ONNX",
    "demo": "train on synthetic rooms and draw the result",
    "info": "show the versions, the kernels built, and the path that each device takes",
}
_DATA = "point-cloud files, data set folders and split files"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See --help\n")


def make_parser() -> argparse.ArgumentParser:
    """What is not given parses as None, so that a file in --config can give it."""
    parser = _Parser("sparsepool", description="Segment point clouds with sparse convolutions.")
    parser.add_argument("--version", action="version", version=sparsepool.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SUMMARIES.items():
        # Without abbreviations, a new option cannot break a user's script.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add = command.add_argument
        if name in ("evaluate", "predict", "export"):
            add("run", type=Path, metavar="RUN", help="a run's folder, or a checkpoint in it")
        if name in ("train", "evaluate", "predict"):
            add("scans", nargs="*" if name == "train" else "+", type=Path, metavar="DATA", help=_DATA)
            add("--config", type=Path, metavar="FILE.toml", help="options that the command line leaves out")
        if name == "evaluate":
            add("--json", action="store_true", help="print JSON instead of a table")
        if name == "info":
            add(
                "--check",
                action="store_true",
                help="compare each kernel with plain torch, and time the U-Net",
            )
        for group in OPTIONS.get(name, ()):
            section = command.add_argument_group(str(group.__doc__).rstrip("."))
            for declared in fields(group):
                if declared.name != "scans":
                    section.add_argument(flag(declared.name), **_argument(declared, group))
    return parser


def _argument(declared: Field, group: type) -> dict[str, Any]:
    parse, summary, metavar = (declared.metadata[key] for key in ("parse", "summary", "metavar"))
    if parse is switch:
        return {"action": "store_true", "default": None, "help": summary}
    if parse is sources:
        return {"action": "extend", "nargs": "+", "metavar": metavar, "help": summary}

    def checked(text: str) -> Any:
        try:
            return parse_value(declared, text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    defaults = [declared.default, *([getattr(UNET34, declared.name)] if group is Recipe else [])]
    if declared.default is not None:
        summary += (
            f" ({'; '.join(dict.fromkeys(map(str, defaults[: 1 if declared.name == 'model' else 2])))})"
        )
    return {"type": checked, "metavar": metavar, "help": summary}
