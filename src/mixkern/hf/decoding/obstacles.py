"""What keeps a graph from serving a call, which then runs the model's own code at each step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mixkern._versions.torch import DispatchMode, is_dispatch_watched, leaves_of
from mixkern.hf.refusals import Obstacle

_WAITS = "its step makes the host and the GPU wait for each other, in {}"


def check_call(config: Any, kwargs: dict[str, Any]) -> None:
    """`config` is the call's `GenerationConfig`, and `kwargs` the rest of its loop's arguments."""
    if not kwargs.get("use_cache"):
        raise Obstacle("it uses no cache")
    if kwargs.get("synced_gpus"):
        raise Obstacle("it keeps in step with other GPUs")
    if config.is_assistant:
        raise Obstacle("it drafts for another model")
    if config.output_attentions or config.output_hidden_states:
        raise Obstacle("it returns what the layers compute")
    if torch.compiler.is_compiling() or is_dispatch_watched():
        raise Obstacle("a compiler or a dispatch mode is watching")


@contextlib.contextmanager
def watched(device: torch.device) -> Iterator[None]:
    """A context that refuses the operations which a graph cannot hold.

    A capture would fail on them too, but only this leaves CUDA in no state of error.
    """
    with _Conversions(), _Operations(device):
        yield


class _Conversions(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy):
            raise Obstacle(_WAITS.format(function.__name__))
        return function(*args, **(kwargs or {}))


class _Operations(DispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Obstacle(f"its step draws random numbers, in {op}")
        results = op(*args, **(kwargs or {}))
        inputs = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        outputs = leaves_of(results)
        here = [x.device == self.device for x in (*inputs, *outputs) if isinstance(x, Tensor)]
        if not any(here) or _only_fills(op, args):
            return results
        if _reads_values(op, args) or self._crosses(op, inputs, outputs):
            raise Obstacle(_WAITS.format(op))
        return results

    def _crosses(self, op: Any, inputs: list[Tensor], outputs: list[Any]) -> bool:
        if any(isinstance(x, Tensor) and x.device != self.device for x in outputs):
            return True
        # A kernel takes a single number from the host among its arguments, unless it is a copy.
        is_copy = _name(op) in ("_to_copy", "copy_", "index_put", "index_put_", "where")
        return any(x.device != self.device and (x.ndim or is_copy) for x in inputs)


def _only_fills(op: Any, args: Any) -> bool:
    """Whether it is a part of `x[mask] = number`, which PyTorch turns into `masked_fill_`."""
    if _name(op) == "index_put_":
        is_masked = [getattr(x, "dtype", None) for x in args[1]] == [torch.bool]
        return is_masked and _is_number(args[2]) and not any(args[3:])
    return _name(op) == "lift_fresh" and _is_number(args[0])


def _is_number(x: Tensor) -> bool:
    return x.is_cpu and not x.ndim


def _reads_values(op: Any, args: Any) -> bool:
    name = _name(op)
    if name in ("index", "index_put", "index_put_"):
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    if name == "one_hot":  # only the CPU checks its classes
        return len(args) < 2 or args[1] < 0
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    # `torch.tensor` has copied its values to the device by the time of `lift_fresh`.
    return name in ("lift_fresh", "item", "is_nonzero") or any(tag in op.tags for tag in tags)


def _name(op: Any) -> str:
    return op.overloadpacket.__name__
