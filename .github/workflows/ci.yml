name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The runners have no GPU, and no room for torch's CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  # The runners have no CUDA toolkit, so the jobs compile with NVIDIA's wheels.
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/run

  sanitize:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: make sanitize

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
        include:
          - python: "3.10"
            torch: ==2.4.0 # The oldest that we declare. Those not named get the newest.
          - python: "3.12"
            torch: ==2.11.0 # The oldest that compiles a network whole.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Build the sdist, and from it a manylinux wheel for every card
        run: |
          pip install build
          SPARSEPOOL_CUDA=0 python -m build --sdist
          pipx run cibuildwheel --only "cp${PYTHON/./}-manylinux_x86_64" --config-file .github/cibuildwheel.toml \
            --output-dir dist dist/*.tar.gz
        env:
          PYTHON: ${{ matrix.python }}
      - name: Test the wheel, with the sources out of its way
        run: |
          pip install "torch${{ matrix.torch }}" "$(echo dist/*.whl)[test]"
          rm -r sparsepool
          OMP_WAIT_POLICY=passive pytest -n auto --dist loadfile --ignore tests/test_install.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist/
