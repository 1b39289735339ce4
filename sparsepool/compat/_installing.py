"""Making a library's own `import` find its stand-in.

Each stand-in has a folder `_path` that holds packages under that library's names, and no other library's.
"""

import argparse
import importlib
import sys
import sysconfig
from pathlib import Path


class StandIn:
    def __init__(self, name: str, library: str) -> None:
        """`name` is the package in `sparsepool.compat`, and `library` the name that programs import."""
        self.name, self.library = name, library
        self.path = Path(__file__).with_name(name) / "_path"

    def install(self) -> None:
        """Make importing the library give the stand-in, in this process and the workers that it starts.

        Call it before anything imports the library.
        """
        loaded, path = sys.modules.get(self.library), str(self.path)
        if loaded is not None and self.path.parent not in Path(getattr(loaded, "__file__", "") or "").parents:
            raise RuntimeError(
                f"{self.library} has been imported already, and its layers would not take our tensors. Call "
                f"install() earlier, or run `python -m sparsepool.compat.{self.name} enable` once for this "
                "environment."
            )
        # A spawned worker starts with its parent's sys.path, though not with its sys.modules.
        sys.path[:] = [path, *(entry for entry in sys.path if entry != path)]
        importlib.import_module(self.library)

    def main(self) -> None:
        """The commands `enable` and `disable`, through a file that every Python reads as it starts."""
        parser = argparse.ArgumentParser(
            f"python -m sparsepool.compat.{self.name}",
            description=f"Choose whether `import {self.library}` gives sparsepool's stand-in in this "
            "Python environment.",
        )
        parser.add_argument("action", choices=["enable", "disable"])
        action = parser.parse_args().action
        file = Path(sysconfig.get_path("purelib")) / f"sparsepool_{self.name}.pth"
        try:
            if action == "enable":
                # This imports nothing, so a process that never asks for the library starts as fast as before.
                file.write_text(f"import sys; sys.path.insert(0, {str(self.path)!a})\n")
            else:
                file.unlink(missing_ok=True)
        except OSError as error:
            sys.exit(
                f"Cannot {action} the stand-in: {error}. With {self.path} on PYTHONPATH, it needs no file."
            )
        print(f"The stand-in for {self.library} is {action}d for {sys.executable}.")


SPCONV = StandIn("spconv", "spconv")
MINKOWSKI = StandIn("minkowski", "MinkowskiEngine")
SPARSECONVNET = StandIn("sparseconvnet", "sparseconvnet")
