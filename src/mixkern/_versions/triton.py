"""Triton's and Gluon's private API, and what differs between their versions.

Importing this loads Triton, so code that must work without it imports it inside a function.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools import tensor_descriptor

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

# Launch plans call Triton's launcher directly, so they need a version that their tests have seen.
VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
REPLAYABLE = VERSION <= (3, 9) and not INTERPRETED

# Triton 3.6 has only the second name of each pair. Later versions keep some of those, to raise.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_partition = getattr(gl, "barrier", None) or gl.thread_barrier
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_shared = gl.shared_memory_descriptor
reinterpret = getattr(_shared, "reinterpret", None) or _shared._reinterpret
keep_alive = _shared._keep_alive


@gl._core.builtin
def tma_add(target: Any, at: Any, tile: Any, _semantic: Any = None) -> None:
    """`tma_store` that adds atomically. Triton 3.6 has the instruction, but no call for it."""
    place = _semantic._convert_to_ir_values(at, require_i64=False)
    add = gl._core.ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, target.handle, place, tile.handle)


def unchecked_descriptor(
    base: Any, shape: Sequence[int], strides: Sequence[int], block: list[int], layout: Any
) -> TensorDescriptor:
    """Gluon's descriptor without its constructor, whose checks take several microseconds."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.base, descriptor.shape, descriptor.strides = base, shape, strides
    descriptor.block_shape, descriptor.layout = block, layout
    return descriptor


class _Address(NamedTuple):
    value: int

    def data_ptr(self) -> int:
        return self.value


@dataclass
class _TensorMap:
    """A descriptor as the driver takes it."""

    base: Any
    encode: Callable[[int], Any]


DESCRIPTORS = TensorDescriptor, tensor_descriptor.TensorDescriptor, _TensorMap


def movable(descriptor: Any) -> Callable[[int], Any]:
    """A function that gives the same descriptor at another address, for `direct_launch`."""
    if isinstance(descriptor, _TensorMap):
        return descriptor.encode
    kind, fields = type(descriptor), vars(descriptor) | {"base": None}

    def moved(address: int) -> Any:
        copy = object.__new__(kind)
        copy.__dict__.update(fields, base=_Address(address))
        return copy

    return moved


def direct_launch(
    kernel: Any, compiled: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`run` and `rest`, such that `run(*grid, stream, *rest)` repeats the launch of `compiled`.

    The grid needs all three axes. Addresses may stand for the tensors in `rest`.
    """
    named = {name: value for name, value in options.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    # The Nones stand for Triton's launch hooks, which cost microseconds even when unset.
    head, values = (compiled.packed_metadata, None, None, None), [*bound.arguments.values()]
    run = compiled.run
    if VERSION != (3, 6) or run.global_scratch_size or run.profile_scratch_size:
        return run, (compiled.function, *head, *values)
    # All that `run` would add is scratch memory. Later versions pack the arguments in it.
    launch, flags = run.launch, (run.launch_cooperative_grid, run.launch_pdl)
    if maps := getattr(compiled.metadata, "tensordesc_meta", None):
        # The Python that converts descriptors takes longer than the launch that it wraps.
        launch = inspect.getclosurevars(launch).nonlocals["launcher"]
        values = [*_with_tensor_maps(values, iter(maps))]
    return launch, (compiled.function, *flags, None, None, *head, *values)


def _with_tensor_maps(values: list[Any], maps: Iterator[dict[str, Any]]) -> Iterator[Any]:
    for x in values:
        if isinstance(x, (TensorDescriptor, tensor_descriptor.TensorDescriptor)):
            yield from (_tensor_map(x, next(maps)), *x.shape, *x.strides)
        else:
            yield x


def _tensor_map(x: Any, facts: dict[str, Any]) -> _TensorMap:
    fill = triton.runtime.driver.active.utils.fill_tma_descriptor
    element = facts["elem_size"], nvidia.TMA_DTYPE_DEVICE_TO_HOST[facts["elem_type"]]
    fixed = facts["swizzle"], *element, facts["block_size"], x.shape, x.strides, x.padding == "nan"
    return _TensorMap(x.base, lambda address: fill(address, *fixed))


def launch_by_variant(
    kernel: Any,
    grid: tuple[int, ...],
    args: tuple[Any, ...],
    options: dict[str, Any],
    entry: Callable[..., Any],
) -> None:
    """`kernel[grid]`, without the checks and hooks that Triton repeats for a variant it has run.

    `entry(*key).value` holds the compiled variants.
    """
    if not REPLAYABLE:
        kernel[grid](*args, **options)
        return
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    bound, variant, rest = kernel.device_caches[device][-1](*args, **options)
    known = entry(kernel.fn, device, *variant, *rest.items())
    if (compiled := known.value) is None:
        known.value = kernel[grid](*args, **options)
        return
    handles = driver.get_current_stream(device), compiled.function, compiled.packed_metadata
    compiled.run(*(*grid, 1, 1)[:3], *handles, None, None, None, *bound.values())


def device_facts(index: int) -> tuple[int, int, int]:
    """The current GPU's capability, its multiprocessors, and one program's shared bytes."""
    driver = triton.runtime.driver.active
    facts = driver.utils.get_device_properties(index)
    return driver.get_current_target().arch, facts["multiprocessor_count"], facts["max_shared_mem"]
