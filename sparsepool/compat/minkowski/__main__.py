"""`python -m sparsepool.compat.minkowski enable` or `disable`: the stand-in for a whole environment."""

from sparsepool.compat._installing import MINKOWSKI

if __name__ == "__main__":
    MINKOWSKI.main()
