"""PyTorch's private API."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._library.fake_impl import allocate_size
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import _python_dispatch, _pytree

# Inductor's way to allocate on the current device, which skips the dispatcher.
empty_strided_cuda = cast(Any, torch._C._dynamo.guards)._empty_strided_cuda
# `torch.cuda.current_device` also asks whether CUDA has started. A build without CUDA lacks it.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# `torch.compiler.disable` would import Triton along with us.
untraced = torch._disable_dynamo
# `scaled_mm` takes scales for blocks of 128 from CUDA 12.9 on.
HAS_BLOCKWISE_CUBLAS = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
DispatchMode = _python_dispatch.TorchDispatchMode
leaves_of, map_leaves = _pytree.tree_leaves, _pytree.tree_map
has_global_hooks = _has_any_global_hook
without_subclasses = torch._C.DisableTorchFunctionSubclass
# What `autocast` makes of a function: its module, its name, and its name for what it calls.
AUTOCAST_WRAPPER = "torch.amp.autocast_mode", "decorate_autocast", "func"
# The ops behind SDPA on the CPU, on (B, H, T, D). Unlike SDPA, they give and take the lse.
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_PLAIN = Tensor, nn.Parameter
_keys = cast(Any, torch._C.DispatchKey)
_UNUSUAL_KEYS = ~torch._C.DispatchKeySet(_keys.BackendSelect).add(_keys.ADInplaceOrView).raw_repr()


def current_stream(index: int) -> int:
    """The handle of a GPU's current stream, without making a `Stream` for it."""
    return torch._C._cuda_getCurrentRawStream(index)


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that waits for nothing, and that a graph can hold."""
    torch._assert_async(condition, message)


def unknown_size() -> Any:
    """In a fake kernel, a size that depends on values.

    `new_dynamic_size` would break the graph, unless the user has asked for `fullgraph`.
    """
    return allocate_size(torch.library.get_ctx()._shape_env)


def pin_offset(view: Tensor | None) -> None:
    """Guard on the sizes and indices in a written view's offset, which Inductor would take as 0."""
    offset: Any = None if view is None else view.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_symbol:
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def write_count(x: Tensor) -> int:
    """How often PyTorch has seen x written. An inference tensor has no count."""
    return x._version


def is_plain_eager() -> bool:
    """Whether no mode, transform, tracer or profiler of this thread is there to see an op."""
    return not (
        torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def is_watched() -> bool:
    """The part of `not is_plain_eager()` that `guard_of` may miss. It is much quicker."""
    return (
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.autograd.profiler._is_profiler_enabled
    )


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether other tensors have the same types, dtypes, devices, sizes and strides.

    It also compares their dispatch keys with the thread's, and whether they require gradients.
    """
    guards = cast(Any, torch._C._dynamo.guards).TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def are_plain_values(tensors: Iterable[Tensor | None]) -> bool:
    """Whether they are just what their memory holds, on a CPU or GPU, and autograd ignores them."""
    recording = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN
            or not (x.is_cuda or x.is_cpu)
            or x.is_neg()
            or x._is_zerotensor()
            or (recording and x.requires_grad)
        ):
            return False
    return True


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python that serves `torch.func`'s transforms."""
    return cast(Any, super(torch.autograd.Function, function)).apply


def is_dispatch_watched() -> bool:
    """Whether a `TorchDispatchMode` sees each op and its result."""
    return torch._C._len_torch_dispatch_stack() > 0


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP gathers its parameters for each pass."""
    return getattr(module, "_is_fsdp_managed_module", False)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def autocast_in(closure: Any, kind: str, outside: torch.dtype | None) -> torch.dtype | None:
    """Autocast's dtype for this kind of device, inside the `AUTOCAST_WRAPPER` with this closure."""
    context = closure["autocast_instance"]
    if context.device != kind:
        return outside
    return context.fast_dtype if context._enabled else None


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_compiled(module: nn.Module) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """After a capture that failed, PyTorch 2.11's allocator would take it to be still under way."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Garbage may hold a graph or a memory pool. Freeing one during a capture, or while another
    pool is in use, aborts the process.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    )


def _is_fsdp2s(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")


def has_plain_weight(module: Any) -> bool:
    """Whether a pass finds its weight to be no tensor subclass, once FSDP2 has gathered it."""
    weight = module.weight
    if is_sharded(module):
        weight = getattr(weight, "_local_tensor", weight)
    return type(weight) in (Tensor, nn.Parameter)


def hooks_see_output(module: nn.Module) -> bool:
    """Or its gradient. FSDP2's hooks do not count, since any tensor will do for them."""
    others = [hook for hook in module._forward_hooks.values() if not _is_fsdp2s(hook)]
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(others or backward or _has_any_global_hook())


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def member(module: Any, name: str) -> Any:
    """`getattr` for a submodule or a parameter, which `nn.Module` finds only after a slow miss."""
    found = module._modules.get(name)
    if found is None:
        found = module._parameters.get(name, module)
    return getattr(module, name) if found is module or name in module.__dict__ else found


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def replace_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    """Swap the mapping itself, which runs no hook and minds no clash with another attribute."""
    module._parameters = parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def replace_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    module._buffers = buffers


def causal_flash_attention(q: Tensor, k: Tensor, v: Tensor, left: int, right: int) -> Tensor:
    """The op behind SDPA's flash backend, on (B, T, H, D). Unlike SDPA, it takes a window."""
    T = q.shape[1]
    return torch.ops.aten._flash_attention_forward(
        q, k, v, None, None, T, T, 0.0, True, False, window_size_left=left, window_size_right=right
    )[0]


def packed_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int
) -> Tensor:
    """The same op on causal sequences that lie end to end, (T, H, D)."""
    return torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, longest, longest, 0.0, True, False
    )[0]


def cudnn_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The op behind SDPA's cuDNN backend, on (B, H, T, D). It also gives the lse, (B, H, T)."""
    found = torch._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    return found[0], found[1].squeeze(3)


def cudnn_attention_backward(
    given: Sequence[Tensor], lse: Tensor, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. `given` is the output's gradient, those three and the output."""
    seed = lse.new_empty((), dtype=torch.int64)  # only dropout reads it
    lengths = given[1].shape[2], given[2].shape[2]
    # A plan holds the strides of the output's gradient, but PyTorch's key for it leaves them out.
    # That key is compared as bytes, so a dropout of −0 keeps our plans apart from those of SDPA.
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *given, lse.unsqueeze(3), seed, seed, None, None, None, *lengths, -0.0, causal, scale=scale
    )


def cpu_allocations(call: Callable[[], Any]) -> list[int]:
    """The bytes that a call allocates, in order. A negative number frees them."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
