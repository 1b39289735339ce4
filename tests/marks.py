"""Marks that many tests share."""

import pytest
import torch

WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
whole_graphs = pytest.mark.skipif(torch.__version__ < "2.11", reason="older compilers break the graph")
