"""Making `import spconv` find the stand-in. The folder `_path` holds packages under spconv's own names."""

import importlib
import sys
import sysconfig
from pathlib import Path

PATH = Path(__file__).with_name("_path")


def install() -> None:
    """Make `import spconv.pytorch` give the stand-in, in this process and the workers that it starts.

    Call it before anything imports spconv. It also hides `cumm`, which spconv is built on.
    """
    loaded = sys.modules.get("spconv")
    if loaded is not None and PATH not in Path(getattr(loaded, "__file__", None) or "").parents:
        raise RuntimeError(
            "spconv has been imported already, and its layers would not take our tensors. Call install() "
            "earlier, or run `python -m sparsepool.compat.spconv enable` once for this environment."
        )
    # A spawned worker starts with its parent's sys.path, though not with its sys.modules.
    sys.path[:] = [str(PATH), *(entry for entry in sys.path if entry != str(PATH))]
    importlib.import_module("spconv")


def startup_file() -> Path:
    """The file that every Python of this environment would read as it starts."""
    return Path(sysconfig.get_path("purelib")) / "sparsepool_spconv.pth"
