"""Running Python in a process of its own, since installing a stand-in cannot be undone."""

import os
import subprocess
import sys
from pathlib import Path

import sparsepool

PATHS = [str(Path(sparsepool.__file__).parents[1]), *filter(None, sys.path)]


def run(*arguments, python=sys.executable):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(PATHS)}
    result = subprocess.run(
        [python, *arguments],
        cwd=Path(__file__).parent,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
