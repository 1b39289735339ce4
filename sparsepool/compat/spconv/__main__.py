"""`python -m sparsepool.compat.spconv enable` or `disable`: the stand-in for a whole environment."""

import argparse
import sys

from sparsepool.compat.spconv._installing import PATH, startup_file


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m sparsepool.compat.spconv",
        description="Choose whether `import spconv` gives sparsepool's stand-in in this Python environment.",
    )
    parser.add_argument("action", choices=["enable", "disable"])
    action, file = parser.parse_args().action, startup_file()
    try:
        if action == "enable":
            # This imports nothing, so a process that never asks for spconv starts as fast as before.
            file.write_text(f"import sys; sys.path.insert(0, {str(PATH)!a})\n")
        else:
            file.unlink(missing_ok=True)
    except OSError as error:
        sys.exit(f"Cannot {action} the stand-in: {error}. With {PATH} on PYTHONPATH, it needs no file.")
    print(f"The stand-in for spconv is {action}d for {sys.executable}.")


if __name__ == "__main__":
    main()
