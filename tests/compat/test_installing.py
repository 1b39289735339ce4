"""The one mechanism by which all three stand-ins take their libraries' names."""

import importlib
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from processes import run

LIBRARIES = {"spconv": "spconv", "minkowski": "MinkowskiEngine", "sparseconvnet": "sparseconvnet"}


@pytest.mark.parametrize("name", LIBRARIES)
def test_install_refuses_to_mix_with_the_library(monkeypatch, name):
    monkeypatch.setitem(sys.modules, LIBRARIES[name], pytest)
    before = list(sys.path)
    with pytest.raises(RuntimeError, match="imported already"):
        importlib.import_module(f"sparsepool.compat.{name}").install()
    assert sys.path == before


@pytest.mark.parametrize("name", LIBRARIES)
def test_an_environment_can_be_switched_over_and_back_for_one_library(tmp_path, name):
    venv.create(tmp_path, symlinks=True)
    python, package = tmp_path / "bin" / "python", importlib.import_module(f"sparsepool.compat.{name}")
    probe = (
        "import sys; from importlib.util import find_spec; assert 'torch' not in sys.modules\n"
        f"for each in {list(LIBRARIES.values())}: print(getattr(find_spec(each), 'origin', None))"
    )
    before = run("-c", probe, python=python).splitlines()
    run("-m", package.__name__, "enable", python=python)
    ours = str(Path(package.__file__).parent / "_path" / LIBRARIES[name] / "__init__.py")
    expected = [ours if each == name else found for each, found in zip(LIBRARIES, before, strict=True)]
    assert run("-c", probe, python=python).splitlines() == expected
    run("-m", package.__name__, "disable", python=python)
    assert run("-c", probe, python=python).splitlines() == before


def test_the_libraries_module_paths_lead_to_one_set_of_classes():
    script = """
        import pickle
        from sparsepool.compat import minkowski, sparseconvnet

        for ours in minkowski, sparseconvnet, minkowski:
            ours.install()

        import MinkowskiEngine as ME
        import MinkowskiEngine.MinkowskiFunctional as MEF
        import MinkowskiEngine.MinkowskiOps as me
        import sparseconvnet as scn
        from MinkowskiEngine.MinkowskiConvolution import MinkowskiConvolution
        from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling
        from MinkowskiEngine.modules.resnet_block import BasicBlock
        from MinkowskiEngine.utils import sparse_quantize

        assert me.SparseTensor is minkowski.SparseTensor and MEF.relu is minkowski.MinkowskiFunctional.relu
        assert ME.MinkowskiConvolution is MinkowskiConvolution and scn is sparseconvnet
        block = pickle.loads(pickle.dumps(BasicBlock(2, 2, dimension=3)))
        print(ME.__version__, type(block.relu) is ME.MinkowskiReLU)
    """
    assert run("-c", textwrap.dedent(script)) == "0.5.4 True"
