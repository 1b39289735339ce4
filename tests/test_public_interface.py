"""Users' code depends on every line of public_interface.txt.

After adding to the interface, renew the file with `PYTHONPATH=. python tests/test_public_interface.py`.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import sparsepool as sp
from sparsepool import segment

LISTING = Path(__file__).with_name("public_interface.txt")
PACKAGE = Path(sp.__file__).parent
MODULES = [
    "",
    ".nn",
    ".functional",
    ".rules",
    ".models",
    ".data",
    ".segment",
    ".compat.mmcv",
    ".compat.weights",
    ".compat.spconv",
    ".compat.spconv.ops",
    ".compat.minkowski",
    ".compat.sparseconvnet",
]
# Users do not build these, so their constructors are no part of the interface.
FROM_FUNCTIONS = (sp.rules.Rulebook, segment.Model)
# A part imports only from itself and from the levels before its own.
LEVELS = [
    "_command_threads kernels",
    "checks",
    "rules",
    "tensor",
    "pytree functional",
    "nn voxels graphs",
    "models data compat",
    "selfcheck",
    "segment",
]


def signature(function, skip=0):
    """Without annotations, whose text changes with the version of Python."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("sparsepool")


def members(kind):
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name in sorted(names - {"extra_repr"}):
        if not name.startswith("_"):
            member = getattr(kind, name, None)
            bound = inspect.isfunction(inspect.getattr_static(kind, name, None))
            yield name + (signature(member, bound) if callable(member) else "")


def describe(name, thing):
    if isinstance(thing, enum.EnumMeta):
        return [name, *(f"  .{member.name}" for member in thing)]
    if inspect.isclass(thing):
        own = (is_ours(thing.__init__) or dataclasses.is_dataclass(thing)) and thing not in FROM_FUNCTIONS
        arguments = signature(thing.__init__, 1) if own else ""
        return [name + arguments, *(f"  .{member}" for member in members(thing))]
    is_function = isinstance(thing, types.FunctionType | types.MethodType | functools.partial)
    return [name + signature(thing) if is_function else name]


def listing():
    lines = []
    for path in MODULES:
        module = importlib.import_module(f"sparsepool{path}")
        lines.append(f"# {module.__name__}")
        # Layers that differ in their number of axes alone share an entry.
        entries = {}
        for name in module.__all__:
            stem, dims = re.fullmatch(r"(.*?)(?:([1-4])d)?", name).groups()
            entries.setdefault((stem, *describe("", getattr(module, name))), []).append(dims)
        for (stem, arguments, *rest), dims in entries.items():
            lines += [stem + (f"[{''.join(dims)}]d" if dims[0] else "") + arguments, *rest]
    return lines


def test_names_and_signatures_are_the_promised_ones():
    assert listing() == LISTING.read_text().splitlines()


def parts_imported_by(file):
    package = file.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = [*package[: len(package) + 1 - level]] * bool(level) + [module] * bool(module)
            for alias in node.names:
                top, *parts = ".".join([*start, alias.name]).split(".")
                if top == "sparsepool":
                    yield from parts[:1]


@pytest.mark.parametrize("level", range(len(LEVELS)), ids=LEVELS)
def test_imports_run_one_way(level):
    below = {*" ".join(LEVELS[:level]).split(), "__version__"}
    for part in LEVELS[level].split():
        for file in [*PACKAGE.glob(f"{part}/**/*.py")] or [PACKAGE / f"{part}.py"]:
            assert set(parts_imported_by(file)) <= below | {part}, file


def test_every_part_has_a_level():
    parts = {path.stem for path in PACKAGE.iterdir() if re.fullmatch(r"_?[a-z]\w*(\.py)?", path.name)}
    assert parts == set(" ".join(LEVELS).split())


def test_importing_needs_torch_and_numpy_alone_and_does_not_start_cuda():
    script = """
import sys, numpy, torch
before = set(sys.modules)
import sparsepool
added = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*added - sys.stdlib_module_names - {"numpy", "torch"}, torch.cuda.is_initialized())
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert result.stdout.split() == ["sparsepool", "False"], result.stderr


if __name__ == "__main__":
    LISTING.write_text("\n".join(listing()) + "\n")
