"""The `sparsepool` command: it calls this package's functions, and reports a mistake in one line."""

import functools
import json
import os
import platform
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

import sparsepool
from sparsepool.kernels.backends import describe
from sparsepool.selfcheck import check

from . import signals
from .commands import evaluate, train
from .demo import demo
from .exporting import export
from .failures import EXPECTED, one_line
from .parser import make_parser
from .predicting import predict
from .scores import table

_OPTIONAL = ("lazrs", "matplotlib", "onnx", "onnxscript", "pye57", "pyproj", "tensorboard", "tomlkit", "tqdm")
_PACKAGES = {name: name for name in _OPTIONAL} | {"laspy": '"laspy[lazrs]"', "lzf": "python-neo-lzf"}


class _Terminated(KeyboardInterrupt):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    command = options.pop("command")
    try:
        with warnings.catch_warnings(), signals.handled((signal.SIGTERM,), _terminate):
            warnings.showwarning = lambda message, *_, **__: _report(str(message))
            result = _run(command, options)
    except ModuleNotFoundError as error:
        if (name := str(error.name).partition(".")[0]) not in _PACKAGES:
            raise
        _report(f"this needs {name}. Install it with: pip install {_PACKAGES[name]}")
        return 1
    except EXPECTED as error:
        _report(one_line(error))
        return 1
    except KeyboardInterrupt as stop:
        _report("interrupted" + (". Carry on with --resume" if command in ("train", "predict") else ""))
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    if os.environ.get("RANK", "0") == "0":
        print(result, flush=True)
    return 0


def _run(command: str, options: dict[str, Any]) -> str:
    """Returns what to print."""
    if (options.get("model") or options.get("config")) and "" not in sys.path:
        sys.path.append("")  # --model finds a module in the current folder, as under `python -m`.
    if command == "train":
        metrics = train(**options | {"scans": options["scans"] or None})
        done = f"The run is in {options['out']}" if options["out"] else "The run has finished"
        return f"{table(metrics)}\n{done}" if "miou" in metrics else done
    if command == "evaluate":
        as_json = options.pop("json")
        metrics = evaluate(**options)
        return json.dumps(metrics, indent=2) if as_json else table(metrics)
    if command == "predict":
        return f"The labels are in {os.path.commonpath(predict(**options))}"
    if command == "export":
        return f"The model is in {export(**options)}"
    if command == "demo":
        return demo(**options)
    return _info_and_check() if options["check"] else _info()


def _info() -> str:
    versions = {
        "sparsepool": sparsepool.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "NumPy": np.__version__,
    }
    return "\n".join(f"{name}: {value}" for name, value in (versions | describe()).items())


def _info_and_check() -> str:
    say = functools.partial(print, flush=True)
    say(_info())
    if not check(say):
        raise ValueError("some kernels failed. Please report this output; SPARSEPOOL_PORTABLE=1 avoids them.")
    return "No fault was found."


def _terminate(*_: Any) -> NoReturn:
    """As an exception, so that half-written files are removed."""
    raise _Terminated


def _report(message: str) -> None:
    print(f"sparsepool: {message}", file=sys.stderr)
