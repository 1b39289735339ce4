"""`python -m sparsepool.compat.sparseconvnet enable` or `disable`: the stand-in for a whole environment."""

from sparsepool.compat._installing import SPARSECONVNET

if __name__ == "__main__":
    SPARSECONVNET.main()
