"""`python -m sparsepool.compat.spconv enable` or `disable`: the stand-in for a whole environment."""

from sparsepool.compat._installing import SPCONV

if __name__ == "__main__":
    SPCONV.main()
