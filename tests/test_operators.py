"""The registered operators, the bindings under them, and the private names of torch that they lean on."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from marks import WHERE, whole_graphs
from networks import NETWORKS, results, trained
from sites import line
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import sparsepool as sp
from sparsepool.kernels import backends, tables
from sparsepool.kernels import batch_norm as norms
from sparsepool.kernels.operators import OPERATORS

# How many of each operator's first arguments take gradients.
DIFFERENTIABLE = {
    **dict.fromkeys(["pool", "pool_grad", "pool_groups", "spread_groups", "psa_mask"], 1),
    **dict.fromkeys(["local_response_norm", "softmax_focal_loss", "sigmoid_focal_loss"], 1),
    **dict.fromkeys(["conv_weight_grad", "blend", "splat", "corner_products"], 2),
    **{"conv": 3, "batch_norm": 4, "conv_norm": 6},
}


class Calls(TorchDispatchMode):
    """The first arguments of each of our operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "sparsepool":
            self.arguments.setdefault(operator.__name__.removesuffix(".default"), args)
        return operator(*args, **kwargs or {})


def calls_of_compiled_programs(others):
    features, *rest = others["conv_norm"]
    rows, grad, like, *links, _ = others["conv_weight_grad"]
    coords = others["reach_sites"][0]
    survey = OPERATORS["sort_for_late_check"].run(coords)
    moments, count = torch.rand(3, 4, device=rows.device) + 2, rows.new_zeros((), dtype=torch.int64)
    return {
        "conv_of_parts": (*features.tensor_split([1], 1), *rest),
        "weight_grad_of_parts": (
            rows,
            rows,
            grad,
            like.new_empty(*like.shape[:-1], 2 * rows.shape[1]),
            *links,
        ),
        "sort_for_late_check": (coords,),
        "check_and_reach": (*survey, coords, [], 0, True, *others["reach_sites"][2:-1], rows),
        "track_moments": (moments, None, None, moments[1] * 2, moments[2] * 2, count, 0.0, 0.1, True, "", -1),
    }


@pytest.fixture(scope="module", params=WHERE)
def calls(request):
    torch.manual_seed(0)
    where = request.param
    with Calls() as calls:
        for kind in NETWORKS:
            net, inputs = trained(kind, where), kind.inputs(128, where)
            results(net, net, inputs)
            with torch.no_grad():
                net.eval()(*inputs)
        x, weight = line([[1, 2], [3, 4]], where), torch.ones(2, device=where, requires_grad=True)
        sp.functional.softmax_focal_loss(x, x.coords[:, 1], weight=weight)
        sp.functional.interpolate(x, weight[:, None]).sum().backward()
    return calls.arguments | calls_of_compiled_programs(calls.arguments)


@whole_graphs
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"sum_over_ranks"}))  # That one has its own ranks.
def test_opcheck(calls, name):
    operator, flat = OPERATORS[name], tree_map_only(torch.Tensor, lambda x: x.detach().clone(), calls[name])
    for tensor in flat[: DIFFERENTIABLE.get(name, 0)]:
        tensor is None or tensor.requires_grad_()
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # A table has room that nothing writes, so two runs differ there. test_compile.py covers it.
    torch.library.opcheck(
        operator.registered, flat, test_utils=checks[:3] if name == "build_table" else checks
    )


@pytest.mark.parametrize("momentum", [0.1, -1.0])
@pytest.mark.parametrize("where", WHERE)
def test_tracking_alone_moves_the_statistics_as_the_twin_does(where, momentum):
    count = torch.tensor(3, device=where)
    ours = norms.Norm(None, None, *torch.rand(2, 300, device=where), count, 0.0, momentum, True)
    twins = copy.deepcopy(ours)
    for rows in 5, 1, 0, 2:
        moments = torch.rand(3, 300, device=where)
        moments[0] = rows
        norms.track_moments(moments, ours)
        norms.track(twins, moments)
    torch.testing.assert_close(ours[2:5], twins[2:5])
    assert count == 5


@pytest.mark.parametrize("where", WHERE)
def test_bindings_name_the_argument_that_they_refuse(where):
    rows, moments = torch.ones(4, 3, device=where), torch.empty(3, 3, device=where)
    fields = {"features": rows, "dtype": rows.dtype, "rows": 4, "channels": 3, "moments": moments}
    kernel = backends.kernels_on(rows).batch_moments
    kernel(**fields)
    assert moments.tolist() == [[4] * 3, [1] * 3, [0] * 3]
    for wrong, message in [
        ({"moments": moments.double()}, "moments is torch.float64; expected torch.float32"),
        ({"dtype": torch.float16}, "dtype is torch.float16; expected torch.float32"),
        ({"moments": moments.to("meta")}, "moments is on meta"),
        ({"features": FakeTensorMode().from_tensor(rows)}, "features is a .*FakeTensor"),
        ({"features": rows.tolist()}, "features is a .*list"),
        ({"rows": None}, "rows is missing"),
        ({"columns": 3}, "lacks some of the fields"),
    ]:
        with pytest.raises(TypeError, match=message):
            kernel(**fields | wrong)


def test_python_has_the_constants_of_the_headers():
    kernels = backends.kernels_on(torch.empty(0))
    assert (kernels.kTileSlots, kernels.kTablePadding) == (tables.TILE_SLOTS, tables.TABLE_PADDING)


def test_no_two_headers_of_one_backend_define_the_same_name():
    """The linker would take one definition for both, and say nothing."""
    for backend in "cpu", "cuda":
        folders = (Path(__file__).parents[1] / "csrc" / name for name in ("interface", "common", backend))
        texts = [path.read_text() for folder in folders for path in folder.glob("**/*.*h")]
        pattern = re.compile(r"^(?:struct|class|enum class) (?:alignas\(.*?\) )?(\w+) [{:]", re.MULTILINE)
        names = [name for text in texts for name in set(pattern.findall(text))]
        assert "Reduction" in names
        assert [name for name in names if names.count(name) > 1] == []


def test_a_kernel_on_another_card_runs_with_that_card_current(monkeypatch):
    """Torch's allocator takes scratch from its current device."""
    events = []

    class Device:
        def __init__(self, gpu):
            events.append(gpu)

        def __enter__(self):
            events.append("entered")

        def __exit__(self, *_):
            events.append("left")

    class Module:
        def bind(*_):
            return {"conv": lambda **fields: events.append(fields)}

    monkeypatch.setattr(torch.cuda, "device", Device)
    monkeypatch.setattr(backends, "_load", lambda _: Module)
    backends._bind.__wrapped__("cuda", 1, 0, 1, False).conv(relu=True)
    assert events == [1, "entered", {"relu": True}, "left"]


@pytest.mark.parametrize("where", WHERE)
def test_the_public_fallbacks_give_the_same_results(where):
    script = f"""
import pkgutil, torch
def missing(name): raise AttributeError(name)
if HIDE: pkgutil.resolve_name = missing
import networks
torch.manual_seed(0)
net = networks.trained(networks.StandIn, "{where}")
parts = networks.results(net, net, net.inputs(99, "{where}"))[:3]
print([round(float(part.abs().sum()), 2) for part in parts])
"""
    paths = f"import sys; sys.path[:0] = {[str(Path(sp.__file__).parents[1]), str(Path(__file__).parent)]}\n"
    with_private, without = (
        subprocess.check_output([sys.executable, "-c", paths + script.replace("HIDE", hide)])
        for hide in ("False", "True")
    )
    assert with_private == without != b""
