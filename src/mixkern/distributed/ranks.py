"""The ranks of a call, and the check that they all make the same one."""

from collections.abc import Mapping
from contextlib import nullcontext
from numbers import Integral, Number
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mixkern._core.checks import INDICES, DtypeError, autocasting
from mixkern.ops.quant import GroupedTensor, PackedWeight

Group = dist.ProcessGroup | DeviceMesh | None


class Ranks(NamedTuple):
    group: dist.ProcessGroup | None
    me: int
    size: int

    @staticmethod
    def of(group: Group) -> "Ranks":
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group has {group.ndim} axes; it needs one, as in mesh['name']")
            group = group.get_group()
        elif group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group is {group!r}; it needs to be a DeviceMesh or one of this rank's groups"
            )
        return Ranks(group, dist.get_rank(group), dist.get_world_size(group))

    def agree(
        self, operation: str, dim: int, split: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> dict[str, list[int]]:
        """Raise on every rank unless the calls differ only in the `dim` axis of `split` tensors.

        Returns that axis's size on each rank, by name. Any later check of these arguments fails
        on all ranks or on none, so no rank is left waiting for another.
        """
        main = next(iter(split.values()))
        found = {name: _describe(x, main, dim) for name, x in split.items()}
        found |= {name: _describe(x, main, None) for name, x in shared.items()}
        calls: list[Any] = [None] * self.size
        # NCCL sends objects from the current GPU, which is every rank's first unless it was set.
        with torch.cuda.device_of(main) if isinstance(main, Tensor) else nullcontext():
            dist.all_gather_object(calls, {"the function": (operation, None)} | found, self.group)
        for rank, call in enumerate(calls):
            for name, (first, _) in calls[0].items():
                if call[name][0] != first:
                    raise ValueError(
                        f"{name} is {first} on rank 0 and {call[name][0]} on rank {rank}; "
                        "it needs to be alike on every rank"
                    )
        sized = [name for name in split if found[name][1] is not None]
        return {name: [call[name][1] for call in calls] for name in sized}


def common(sizes: Mapping[str, list[int]], *names: str) -> list[int]:
    """Each rank's size of an axis that these arguments share. Only the first has to be given."""
    if names[0] not in sizes:
        raise DtypeError(f"{names[0]} has no axis to split; it needs to be this rank's shard")
    first = sizes[names[0]]
    for name in names[1:]:
        if sizes.get(name, first) != first:
            raise ValueError(
                f"{name} has sizes {sizes[name]} on the ranks; it needs {first}, as {names[0]} has"
            )
    return first


def _describe(x: Any, main: Any, dim: int | None) -> tuple[str, int | None]:
    """What has to be alike on every rank, and the size that need not be. This never raises."""
    if isinstance(x, GroupedTensor):
        members = x.layout if isinstance(x.layout, list) else []
        about = f"a group of {sorted(set(members))} in {x.recipe or x.dtype}"
        return about + " without data" * (x.data is None) + _place(x, main), x.num_tensors
    if isinstance(x, PackedWeight):
        abouts, sizes = zip(*(_describe(field, main, dim) for field in x), strict=True)
        uneven = len({*sizes} - {None}) > 1
        strided = any(isinstance(field, Tensor) and not field.is_contiguous() for field in x)
        faults = " of several sizes" * uneven + " with strides" * strided
        return f"packed as ({', '.join(abouts)}){faults}", sizes[1]
    if isinstance(x, (tuple, list)):
        return f"({', '.join(_describe(item, main, None)[0] for item in x)})", None
    if not isinstance(x, Tensor):
        return repr(x) if x is None or isinstance(x, (str, Number)) else str(type(x)), None
    shape, size = [str(n) for n in x.shape], None
    if isinstance(dim, (int, Integral)) and -x.ndim <= dim < x.ndim:
        shape[dim], size = "*", x.shape[dim]
    about = f"{x.dtype} ({', '.join(shape)})" + _place(x, main)
    if dim is None and x.dtype in INDICES and not x.is_meta:  # offsets decide who sends what
        about += f" holding {x.tolist()}"
    about += " with a gradient" * (x.requires_grad and torch.is_grad_enabled())
    if autocasting(x):
        about += f" under autocast to {torch.get_autocast_dtype(x.device.type)}"
    return about, size


def _place(x: Tensor | GroupedTensor, main: Any) -> str:
    together = x.device == getattr(main, "device", None)
    return f" on {x.device.type}" if together else f" apart, on {x.device.type}"
