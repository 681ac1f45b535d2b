"""The tensors in a checkpoint's files, described without reading their values."""

import functools
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mixkern._versions import transformers as private

ABSENT = "absent"
_LFS_POINTER = b"version https://git-lfs"
_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


@dataclass(frozen=True)
class Stored:
    """One tensor of a file. A dtype that no reader takes keeps the name that the file gives it."""

    name: str
    dtype: torch.dtype | str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    def require(self, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
        if self.dtype == ABSENT:
            raise lacks(self.name)
        if dtypes and self.dtype not in dtypes:
            choices = " or ".join(map(str, dtypes))
            raise ValueError(f"{self.name} has dtype {self.dtype}; it needs {choices}")
        if self.shape != shape:
            raise ValueError(f"{self.name} has shape {self.shape}; it needs {shape}")


def lacks(name: str) -> ValueError:
    return ValueError(f"the checkpoint lacks {name}")


def needed(tensors: dict[str, Stored], name: str) -> Stored:
    """If it is absent, `require` says so: that is no error in a layer that the model leaves out."""
    return tensors.get(name) or Stored(name, ABSENT, (), Tensor)


def list_tensors(files: Iterable[str], weights_only: bool) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        refuse_pointer(Path(file))
        try:
            found = (
                _safetensors(file) if file.endswith(".safetensors") else _bin(file, weights_only)
            )
        except (SafetensorError, RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            message = f"cannot read {file}, which may be cut short or damaged: {error}"
            raise ValueError(message) from error
        tensors |= {tensor.name: tensor for tensor in found}
    return tensors


def refuse_pointer(file: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{file} is a Git LFS pointer; fetch the file with `git lfs pull`")


def _safetensors(file: str) -> list[Stored]:
    # A mapped file's pages would stay in the process until the last shard is read.
    handle = safe_open(file, "pt", backend="pread")
    tensors = []
    for name in handle.keys():  # noqa: SIM118
        header, read = handle.get_slice(name), functools.partial(handle.get_tensor, name)
        dtype = header.get_dtype()
        tensors.append(Stored(name, _DTYPES.get(dtype, dtype), tuple(header.get_shape()), read))
    return tensors


def _bin(file: str, weights_only: bool) -> list[Stored]:
    return [
        Stored(name, tensor.dtype, tuple(tensor.shape), tensor.detach)
        for name, tensor in private.map_file(file, weights_only).items()
        if isinstance(tensor, Tensor)
    ]
