"""Saving groups to a safetensors file, and loading them."""

import itertools
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS
from mixkern._core.files import replacing
from mixkern.ops.quant import checks, quantizers
from mixkern.ops.quant.grouped import BUFFERS, GroupedTensor
from mixkern.ops.quant.quantizers import Device, Float8Quantizer, Quantizer
from mixkern.ops.quant.recipe import Shape
from mixkern.ops.quant.rows import Rows

VERSION = 1
_DTYPES = {str(dtype): dtype for dtype in FLOATS}
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_META = torch.device("meta")


def save(path: str | os.PathLike[str], groups: Mapping[str, GroupedTensor]) -> None:
    """Write named groups to one safetensors file. If that fails, an older file is left whole.

    A link at `path` is replaced, and what it points to is left alone.
    """
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups is of type {type(groups).__name__}; it needs to be a dict")
    for name, group in groups.items():
        _check_group(name, group)
    tensors: dict[str, Tensor] = {}
    storages = set()
    for name, group in groups.items():
        for key, owner, attribute in _slots(name, group):
            x = getattr(owner, attribute).detach().cpu()
            if x.numel() == 1:  # it is contiguous with any stride, but bytes need a stride of 1
                x = x.clone(memory_format=torch.contiguous_format)
            # safetensors refuses tensors that share memory.
            address = x.untyped_storage().data_ptr()
            tensors[key] = x.clone() if address in storages else x
            storages.add(address)
    contents = json.dumps(
        {
            "groups": {name: _describe(group) for name, group in groups.items()},
            "crc32": {key: _checksum(x) for key, x in tensors.items()},
        }
    )
    metadata = {
        "mixkern_version": str(VERSION),
        "mixkern_contents": contents,
        "mixkern_contents_crc32": str(zlib.crc32(contents.encode())),
    }
    try:
        with replacing(Path(path)) as partial:
            safetensors.torch.save_file(tensors, partial, metadata)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def load(
    path: str | os.PathLike[str], device: Device = "cpu", *, backend: Backend = "auto"
) -> dict[str, GroupedTensor]:
    """Read the groups of a file that `save` wrote. Their quantizers get `backend`.

    A cut, damaged, foreign or newer file raises ValueError, with its path and the cause.
    """
    check_backend(backend)
    device = torch.empty(0, device=device).device
    Path(path).open("rb").close()  # for the usual errors, which name the path
    try:
        with safetensors.safe_open(path, "pt") as file:
            contents = _contents(file.metadata() or {})
            unread = set(file.keys())

            def read(key: str, like: Tensor) -> Tensor:
                if key not in unread:
                    raise ValueError(f"the tensor {key!r} is missing")
                unread.remove(key)
                x = file.get_tensor(key)
                if (x.dtype, x.shape) != (like.dtype, like.shape):
                    raise ValueError(
                        f"{key!r} is {x.dtype} {tuple(x.shape)}; "
                        f"its group needs {like.dtype} {tuple(like.shape)}"
                    )
                if _checksum(x) != contents["crc32"][key]:
                    raise ValueError(f"{key!r} does not match its checksum")
                return x.to(device, copy=True)  # or it would change with the file

            groups = {}
            for name, description in contents["groups"].items():
                groups[name] = group = _outline(description, device, backend)
                for key, owner, attribute in list(_slots(name, group)):
                    setattr(owner, attribute, read(key, getattr(owner, attribute)))
                group._share_state()
            if unread:
                raise ValueError(f"the tensor {min(unread)!r} belongs to no group")
            return groups
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot load {path}: it is cut short or not safetensors ({error})"
        ) from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (AttributeError, KeyError, IndexError, TypeError) as error:
        raise ValueError(f"cannot load {path}: its contents are malformed ({error!r})") from error


def _check_group(name: str, group: GroupedTensor) -> None:
    if not isinstance(name, str) or not isinstance(group, GroupedTensor):
        raise TypeError(
            f"groups maps {name!r} to a {type(group).__name__}; it needs str to GroupedTensor"
        )
    if not group.has_data() or group.device == _META:
        raise ValueError(
            f"groups[{name!r}] is cleared or on the meta device; it needs to hold data"
        )
    transposed = isinstance(group.layout, Rows) and group.layout.transposed
    if transposed or (group.recipe is not None and group.recipe.signs is not None):
        raise ValueError(f"groups[{name!r}] is a columnwise copy; it needs to be the whole group")


def _slots(name: str, group: GroupedTensor) -> Iterator[tuple[str, object, str]]:
    """Each of a group's tensors: its key in the file, and the attribute that holds it."""
    owners: list[tuple[str, object, tuple[str, ...]]] = [("", group, BUFFERS)]
    if (other := group.columnwise) is not None:
        own_amax = () if other.amax is group.amax else ("amax",)
        owners.append(("columnwise_", other, ("data", "scale_inv", *own_amax)))
    if isinstance(group.quantizer, Float8Quantizer):
        owners.append(("quantizer_", group.quantizer, ("scale", "amax", "amax_history")))
    for prefix, owner, attributes in owners:
        for attribute in attributes:
            if getattr(owner, attribute) is not None:
                yield f"{name}.{prefix}{attribute}", owner, attribute


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data) if x.numel() else 0


def _contents(metadata: dict[str, str]) -> Any:
    version = metadata.get("mixkern_version")
    if version is None:
        raise ValueError("it is a safetensors file that mixkern.save did not write")
    if version != str(VERSION):
        raise ValueError(
            f"its format version is {version}, and this release reads {VERSION}; "
            "a newer file needs a newer mixkern"
        )
    contents = metadata["mixkern_contents"]
    if str(zlib.crc32(contents.encode())) != metadata["mixkern_contents_crc32"]:
        raise ValueError("its list of contents does not match its checksum")
    return json.loads(contents)


def _describe(group: GroupedTensor) -> dict[str, Any]:
    description: dict[str, Any] = {"shape": group.shape, "dtype": str(group.dtype)}
    if isinstance(group.layout, Rows):
        description["from_rows"] = group.logical_shape
    if (quantizer := group.quantizer) is None:
        return description
    recipe = quantizer.columnwise_recipe
    options: dict[str, Any] = {
        "rowwise": group.data is not None,
        "columnwise": group.columnwise is not None,
    }
    if recipe.scaling in ("current", "block"):
        options |= {"force_pow_2_scales": recipe.power_of_2, "amax_epsilon": recipe.amax_epsilon}
    if recipe.scaling == "block":
        options["block_scaling_dim"] = 2 if recipe.square else 1
    elif recipe.scaling == "mx":
        options["scale_rounding"] = "up" if recipe.round_up else "floor"
    elif recipe.scaling == "nvfp4":
        options |= {
            "with_2d_quantization": recipe.square,
            "with_rht": recipe.signs is not None,
            "with_post_rht_amax": recipe.amax_after,
            "with_random_sign_mask": recipe.signs != 0,
            "stochastic_rounding": recipe.stochastic,
        }
    elif isinstance(quantizer, Float8Quantizer):
        state = quantizer.scale, quantizer.amax, quantizer.amax_history, group.amax_history
        description["state_shapes"] = [None if x is None else x.shape for x in state]
    return description | {"scaling": recipe.scaling, "element": recipe.element, "options": options}


def _outline(description: dict[str, Any], device: torch.device, backend: Backend) -> GroupedTensor:
    """The group of this description, with meta tensors where the file's will go."""
    shapes = checks.check_shapes(len(description["shape"]), description["shape"])
    layout: list[Shape] | Rows = shapes
    if "from_rows" in description:
        ((height, width),) = checks.check_shapes(1, [description["from_rows"]])
        offsets = [0, *itertools.accumulate(rows for rows, _ in shapes)]
        if offsets[-1] > height or any(columns != width for _, columns in shapes):
            raise ValueError(f"members of shapes {shapes} are not rows of {(height, width)}")
        layout = Rows(torch.tensor(offsets, device=device), height, width)
    state = _state(description.get("state_shapes", [None] * 4), len(shapes))
    quantizer = _quantizer(description, state, backend) if "scaling" in description else None
    if quantizer is not None:
        quantizer.device = device
        for i, shape in enumerate(shapes):
            quantizer.check_shape(f"member {i}", shape)
    group = GroupedTensor(layout, quantizer, _DTYPES[description["dtype"]], _META)._allocate()
    group.amax_history = state[3]
    for copy in (group, group.columnwise):
        if copy is not None:
            copy.device = device
    return group


def _state(shapes: list[Any], members: int) -> list[Tensor | None]:
    """Meta tensors for the quantizer's scale, amax and history, and the group's history."""
    for shape in shapes[:2]:
        if shape is not None and any(size != 1 for size in shape):
            raise ValueError(f"a scale or amax has shape {shape}; it needs one element")
    for shape, width in zip(shapes[2:], (1, members), strict=True):
        if shape is not None and (shape[1:] != [width] or shape[0] < 1):
            raise ValueError(f"a history has shape {shape}; it needs (length, {width})")
    return [
        None if shape is None else torch.empty(shape, dtype=torch.float32, device=_META)
        for shape in shapes
    ]


def _quantizer(description: dict[str, Any], state: list[Any], backend: Backend) -> Quantizer:
    scaling, element = description["scaling"], description["element"]
    options = description["options"] | {"backend": backend}
    if element == "e2m1":
        return {"mx": quantizers.MXFP4Quantizer, "nvfp4": quantizers.NVFP4Quantizer}[scaling](
            **options
        )
    if scaling == "delayed":
        delayed = Float8Quantizer(state[0], state[1], _FP8[element], **options)
        delayed.amax_history = state[2]
        return delayed
    kinds = {
        "current": quantizers.Float8CurrentScalingQuantizer,
        "block": quantizers.Float8BlockQuantizer,
        "mx": quantizers.MXFP8Quantizer,
    }
    return kinds[scaling](_FP8[element], **options)
