"""In the `sparsepool` command alone, OpenMP's threads spin only briefly before they sleep.

With other work on the cores, their usual spinning makes a step ten times as slow. OpenMP reads its settings
as torch loads, and the package loads torch before any code of the command runs, so it imports this first.
"""

import os
import sys
from pathlib import Path

# While `python -m NAME` imports NAME's package, argv has "-m" in the place of NAME.
_program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])

if Path(_program).stem == "sparsepool" and "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
