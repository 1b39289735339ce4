import sys

from sparsepool.segment.cli import main

if __name__ == "__main__":
    sys.exit(main())
