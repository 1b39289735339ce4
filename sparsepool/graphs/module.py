"""The module that `sparsepool.graphed` returns."""

from typing import Any

from torch import nn

from sparsepool.checks import check_module
from sparsepool.graphs.replayer import Replayer
from sparsepool.kernels.internals import share_members


def graphed(model: nn.Module) -> nn.Module:
    """A module that is called like `model`, and on a GPU replays it from CUDA graphs, on any sites.

    It shares the model's parameters, buffers, attributes and state dict. A model that cannot be replayed gets
    an error that says why. On other devices, it calls the model.
    """
    if isinstance(check_module("model", model), nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise TypeError(f"model is a {type(model).__name__}; wrap the graphed module in that instead.")
    return model if isinstance(model, Graphed) else Graphed(model)


class Graphed(nn.Module):
    """The model is no child, so its parameters keep their names. Its children are this module's too."""

    _replayer: Replayer

    def __init__(self, model: nn.Module) -> None:
        vars(self).update(vars(nn.Module()), _replayer=Replayer(model))
        del vars(self)["training"]
        share_members(self, model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._replayer(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replayer.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._replayer.model, name, value)

    def __reduce__(self) -> tuple:
        return Graphed, (self._replayer.model,)

    # A model may have its own forms of these.
    def train(self, mode: bool = True) -> "Graphed":
        self._replayer.model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._replayer.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._replayer.model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._replayer.model._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "Graphed":
        """A move or a cast also frees the graphs."""
        self._replayer = Replayer(self._replayer.model._apply(*args, **kwargs))
        return self
