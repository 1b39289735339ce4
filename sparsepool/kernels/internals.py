"""The private names of torch that pay, each with a public fallback that is right but slower.

A layer has about 60 microseconds of host time in inference, and each public way takes several.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode


def _private(path: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return fallback


def _module_with(path: str, **fallbacks: Any) -> Any:
    """For variables, which must be read from their module each time."""
    module = _private(path, None)
    return module if all(hasattr(module, name) for name in fallbacks) else SimpleNamespace(**fallbacks)


def empty_on(device: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _default_group(name: str) -> Any:
    world = torch.distributed.group.WORLD
    if world is None or name != world.group_name:
        raise RuntimeError("with this version of torch, a norm can synchronise only over all ranks.")
    return world


current_gpu: Callable[[], int] = _private("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_stream_handle: Callable[[int], int] = _private(
    "torch:_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
empty_on_current_gpu: Callable[..., Tensor] = _private(
    "torch:_C._dynamo.guards._empty_strided_cuda", lambda *layout: empty_on("cuda", *layout)
)
empty_on_cpu: Callable[..., Tensor] = _private(
    "torch:_C._dynamo.guards._empty_strided_cpu", lambda *layout: empty_on("cpu", *layout)
)
allocate_block: Callable[[int, int], int] = _private(
    "torch:_C._cuda_cudaCachingAllocator_raw_alloc",
    lambda size, stream: torch.cuda.caching_allocator_alloc(size, stream=stream),
)
release_block: Callable[[int], None] = _private(
    "torch:_C._cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)
process_group_named: Callable[[str], Any] = _private(
    "torch.distributed.distributed_c10d:_resolve_process_group", _default_group
)
assert_in_graph: Callable[[Tensor, str], None] = _private("torch:_assert_async", _assert_now)
# The public one imports the compiler, which takes seconds.
uncompiled: Callable[[Callable], Callable] = _private("torch:_disable_dynamo", torch.compiler.disable)
# None if the compiler would pass over a call that came now.
compiler_on_watch: Callable[[], Any] = _private(
    "torch:_C._dynamo.eval_frame.get_eval_frame_callback", lambda: sys.modules.get("torch._dynamo")
)

# A program that cannot tell whether it is traced acts as if it were, which is always right.
dispatch_modes: Callable[[], int] = _private("torch:_C._len_torch_dispatch_stack", lambda: 1)
mode_at: Callable[[int], Any] = _private("torch:_C._get_dispatch_stack_at", lambda place: None)
# This flag is quick, but may stay set after a mode has ended. The next says whether one runs before autograd.
_dispatch = _module_with("torch.utils._python_dispatch", _is_in_torch_dispatch_mode=True)
early_dispatch_modes: Callable[[], int] = _private(
    "torch._ops:_len_torch_dispatch_stack_pre_dispatch", lambda: 1
)
in_jit_trace: Callable[[], bool] = _private("torch:_C._is_tracing", torch.jit.is_tracing)
# Unseen, torch.func raises an error: its tensors have no memory for a kernel to read.
in_torch_func: Callable[[], bool] = _private("torch:_C._are_functorch_transforms_active", lambda: False)
_pass_id: Callable[[], int] = _private("torch:_C._current_graph_task_id", lambda: -1)
_saving_hooks = _private("torch:_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
_keeps_graph = _private("torch:_C._autograd._get_current_graph_task_keep_graph", None)
_forward_mode = _module_with("torch.autograd.forward_ad", _current_level=0)
in_autocast: Callable[[], bool] = _private("torch:_C._is_any_autocast_enabled", lambda: True)
_module_call = _private("torch.nn:Module._wrapped_call_impl", None)
_HOOK_KINDS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_hooks_of_all = _after_all, _before_all, _after_all_backward, _before_all_backward = [
    _private(f"torch.nn.modules.module:_global{kind}", {"unknown": None}) for kind in _HOOK_KINDS
]


zero_all: Callable[[list[Tensor]], Any] = _private(
    "torch:_foreach_zero_", lambda all: [*map(Tensor.zero_, all)]
)
_multiply_all = _private("torch:_foreach_mul", lambda all, factor: [each * factor for each in all])


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes seconds."""
        return False


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """In a few launches."""
    return list(_multiply_all(tensors, 1))


def arguments_by_name(operator: Any, args: Sequence, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, in the schema's order and with its defaults."""
    return {
        each.name: args[place] if place < len(args) else kwargs.get(each.name, each.default_value)
        for place, each in enumerate(operator._schema.arguments)
    }


def in_forward_mode() -> bool:
    return _forward_mode._current_level >= 0


def is_watched() -> bool:
    """False if nothing can be tracing. Each layer asks, so it is one call."""
    return bool(
        _dispatch._is_in_torch_dispatch_mode
        or dispatch_modes()
        or in_torch_func()
        or _forward_mode._current_level >= 0
        or in_jit_trace()
    )


def _called_by_compiler(function: Any) -> Any:
    """As torch.compiler.assume_constant_result, which imports the compiler."""
    function._dynamo_marked_constant = True
    return function


@_called_by_compiler
def compiler_takes_counts() -> bool:
    """Whether the graph in the making may have sizes that only values tell, as it may with `fullgraph`."""
    context = _private("torch._guards:TracingContext", None)
    shapes = context.try_get().fake_mode.shape_env if context else None
    return bool(shapes and shapes.allow_dynamic_output_shape_ops and shapes.allow_scalar_outputs)


@_called_by_compiler
def fix_floats(fixed: bool) -> bool:
    """Set whether the compiler takes the floats that it reads for constants. Returns what that was."""
    config = _private("torch._dynamo:config", None)
    before = getattr(config, "specialize_float", None)
    if config is not None and before is not None:
        config.specialize_float = fixed
    return bool(before)


# For an operator of torch's, what may rewrite a graph around each of its nodes. Only speed depends on them.
REWRITES: dict[Any, Callable[[Any], None]] = {}


def prepare_inductor() -> None:
    """If it is in use. Importing it takes seconds."""
    if "torch._inductor.compile_fx" in sys.modules:
        _shorten_inductors_notes()
        _teach_rewrites()


@functools.cache
def _teach_rewrites() -> None:
    """They get the graph of forward and backward together, in which nothing is written in place."""
    passes = _private("torch._inductor.fx_passes.joint_graph:patterns", None)
    register = _private("torch._inductor.pattern_matcher:register_graph_pattern", None)
    calls_of = _private("torch._inductor.pattern_matcher:CallFunctionVarArgs", None)
    if None not in (passes, register, calls_of):
        for target, rewrite in REWRITES.items():
            register(calls_of(target), pass_dict=passes)(functools.partial(_rewrite_match, rewrite))


def add_call(before: Any, target: Any, args: Sequence, result: Any) -> Any:
    """A node to take the place of `before`, with what Inductor must know of it. `result` is a fake."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args))
    node.meta = {**before.meta, "val": result}
    note_inputs(node)
    return node


def note_inputs(node: Any) -> None:
    """Inductor gives an operator's arguments the strides of these."""
    node.meta["eager_input_vals"] = torch.fx.map_arg(node.args, lambda each: each.meta["val"]), {}


def _rewrite_match(rewrite: Callable[[Any], None], match: Any, /, *_: Any, **__: Any) -> None:
    rewrite(match.output_node())


@functools.cache
def _shorten_inductors_notes() -> None:
    """On first meeting an operator, it writes out every way to the inputs, which for a network has no end."""
    if "2.11" <= torch.__version__ < "2.13" and (
        issue := _private("torch._inductor.exc:OperatorIssue", None)
    ):
        issue.operator_str = staticmethod(lambda target, *_: f"  target: {target}")


def intercept(operator: Any, call: Callable[..., Any]) -> None:
    """Python's calls of a registered operator go to `call(dispatch, *args, **kwargs)`."""
    if (dispatch := getattr(operator, "_op", None)) is not None:
        operator._op = functools.partial(call, dispatch)


# How often torch has seen a tensor written to. No public name tells, and autograd rests on this one.
writes_to: Callable[[Tensor], int] = attrgetter("_version")


def is_plain(module: Any, types: Container[type]) -> bool:
    """Whether nobody could tell if we did a module's work without calling it."""
    if type(module) not in types:
        return False
    own = module.__dict__  # A module's attributes are slow to read.
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or _after_all
        or _before_all
        or _after_all_backward
        or _before_all_backward
    )


def quickly(module: Any) -> Callable[..., Any]:
    """The module or, if nobody could tell, its `forward`. Torch's call takes a sixth of a layer's time."""
    kind = type(module)
    if is_dynamo_compiling() or kind.__call__ is not _module_call:  # Tracers replace that.
        return module
    return module.forward if is_plain(module, (kind,)) and module._compiled_call_impl is None else module


def call_quickly(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The same, as the `__call__` of a layer that other people's code calls."""
    call = nn.Module.__call__
    if is_dynamo_compiling() or call is not _module_call or module._compiled_call_impl is not None:
        return call(module, *args, **kwargs)
    return (
        module.forward(*args, **kwargs)
        if is_plain(module, (type(module),))
        else call(module, *args, **kwargs)
    )


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its attributes."""
    return [vars(module), module._parameters, module._buffers, module._modules]


def share_members(module: nn.Module, other: nn.Module) -> None:
    for name in "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set":
        vars(module)[name] = vars(other)[name]


def hook_tables(modules: Iterable[nn.Module]) -> list[dict]:
    """Where the hooks lie that calling these modules would fire."""
    return _hooks_of_all + [getattr(module, kind) for module in modules for kind in _HOOK_KINDS]


def has_saving_hooks() -> bool:
    """Whether what autograd saves goes through hooks, as it does inside a checkpoint."""
    return _saving_hooks(False) is not None


def is_compilers_note(hook: Callable) -> bool:
    """While it traces backward, it hooks every node to note a source line. That hook reads no gradient."""
    return getattr(hook, "__module__", "") == "torch._functorch._aot_autograd.logging_utils"


def final_pass_id() -> int:
    """What tells this backward pass from every other. Negative if it retains its graph."""
    return -1 if _keeps_graph is None or _keeps_graph() else _pass_id()


def free_saved_tensors(ctx: Any) -> bool:
    """For a node that has read them. Returns whether they are gone, so that it will not be run again."""
    ctx.maybe_clear_saved_tensors()
    if _keeps_graph is not None:
        return not _keeps_graph()
    try:
        return ctx._raw_saved_tensors is None
    except RuntimeError:
        return True


def direct_apply(node: Any) -> Callable[..., Any]:
    """`node.apply` without its search of the arguments for those of torch.func."""
    return getattr(super(torch.autograd.Function, node), "apply", node.apply)
