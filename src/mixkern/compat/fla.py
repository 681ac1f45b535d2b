"""The delta rules of flash-linear-attention 0.6, with its signatures and layouts."""

import functools
import math
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mixkern._core.autograd import needs_grad
from mixkern._core.checks import FLOATS, Arguments, check_int, wide
from mixkern._core.ops import full_precision
from mixkern.ops.delta_rule import delta_rule, delta_rule_step

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

# What flash-linear-attention reads from **kwargs.
_STATE_KEYWORDS = ("transpose_state_layout",)
_CHUNK_KEYWORDS = ("A_log", "dt_bias", "chunk_size", *_STATE_KEYWORDS)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """`mixkern.delta_rule` with g (b, T, Hv). Returns o, and the final states or None.

    With the keyword `use_gate_in_kernel`, the gate is −exp(A_log) · softplus(g + dt_bias).
    """
    _check_keywords(kwargs, ("use_gate_in_kernel", *_CHUNK_KEYWORDS), cp_context)
    args = _check_tensors(q, k, v, g, beta, "b T Hv")
    if kwargs.get("use_gate_in_kernel"):
        g = _gate(args, g, _required("A_log", kwargs.get("A_log")), kwargs.get("dt_bias"))
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call((q, k, v, g, beta), scale, use_qk_l2norm_in_kernel, cu_seqlens)
    v_first = _values_first(state_v_first, kwargs)
    results = call.run(initial_state, v_first, output_final_state, q.dtype)
    if not return_intermediate_states:
        return results
    return *results, call.before_each_chunk(initial_state, v_first, kwargs.get("chunk_size", 64))


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """`mixkern.delta_rule` with g (b, T, Hv, K). Returns o, and the final states or None.

    With `use_gate_in_kernel`, the gate is −exp(A_log) · softplus(g + dt_bias), or if there is a
    `lower_bound`, lower_bound · sigmoid(exp(A_log) · (g + dt_bias)).
    """
    _check_keywords(kwargs, _CHUNK_KEYWORDS, cp_context)
    args = _check_tensors(q, k, v, g, beta, "b T Hv K")
    if use_gate_in_kernel:
        if safe_gate and lower_bound is None:
            raise ValueError("lower_bound is None; safe_gate needs it with use_gate_in_kernel")
        g = _gate(args, g, kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound)
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call((q, k, v, g, beta), scale, use_qk_l2norm_in_kernel, cu_seqlens)
    v_first = _values_first(state_v_first, kwargs)
    results = call.run(initial_state, v_first, output_final_state, q.dtype)
    if not return_intermediate_states:
        return results
    return *results, call.before_each_chunk(initial_state, v_first, kwargs.get("chunk_size", 64))


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_gated_delta_rule`. g is 0 by default, and beta 1. `gk` (b, T, Hv, K) adds to g."""
    _check_keywords(kwargs, _STATE_KEYWORDS)
    if gv is not None:
        raise ValueError("gv is given; it needs to be None, as no gate acts on the values' axis")
    if use_gate_in_kernel:
        g, A_log = _required("g", g), _required("A_log", A_log)
    Arguments().tensor("v", v, "b T Hv V", FLOATS)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    args = _check_tensors(q, k, v, g, beta, "b T Hv")
    args.small("gk", gk, "b T Hv K")
    if use_gate_in_kernel:
        g = _gate(args, g, A_log, dt_bias)
    if gk is not None:
        g = _widened(g)[..., None] + gk
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call((q, k, v, g, beta), scale, use_qk_l2norm_in_kernel, cu_seqlens)
    v_first = _values_first(state_v_first, kwargs)
    return call.run(initial_state, v_first, output_final_state, v.dtype)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """As `chunk_kda`."""
    _check_keywords(kwargs, _STATE_KEYWORDS)
    args = _check_tensors(q, k, v, g, beta, "b T Hv K")
    if use_gate_in_kernel:
        g = _gate(args, g, A_log, dt_bias, lower_bound)
    beta = _beta(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    call = _Call((q, k, v, g, beta), scale, use_qk_l2norm_in_kernel, cu_seqlens)
    v_first = _values_first(state_v_first, kwargs)
    return call.run(initial_state, v_first, output_final_state, v.dtype)


class _Call(NamedTuple):
    tokens: tuple[Tensor, ...]  # q, k, v, and g and beta after their activations
    scale: float | None
    normalize: bool
    cu_seqlens: Tensor | None

    def run(
        self, initial: Tensor | None, v_first: bool, keep: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """o in `dtype`, and with `keep` the final states."""
        q, initial = self.tokens[0], _keys_first(initial, v_first)
        decoding = q.shape[1] == 1 and self.cu_seqlens is None
        if decoding and initial is not None and not needs_grad(*self.tokens, initial):
            final = initial.to(wide(q.dtype), copy=True)
            o = self._apply(functools.partial(delta_rule_step, final), 0)[:, None]
        else:
            options = {"initial_states": initial, "cu_seqlens": self.cu_seqlens}
            results = self._apply(
                delta_rule, slice(None), **options, return_final_states=bool(keep)
            )
            if not keep:
                return results.to(dtype), None
            o, final = results
        return o.to(dtype), (final.mT if v_first else final).contiguous() if keep else None

    @torch.no_grad()
    def before_each_chunk(self, initial: Tensor | None, v_first: bool, size: int) -> Tensor:
        """The states that enter the chunks, (b, chunks, Hv, K, V), at the cost of a call each."""
        size, initial = check_int("chunk_size", size, least=1), _keys_first(initial, v_first)
        _, k, v, *_ = self.tokens
        (b, T, H, V), K = v.shape, k.shape[3]
        offsets = [0, T] if self.cu_seqlens is None else self.cu_seqlens.tolist()
        starts = [range(start, stop, size) for start, stop in pairwise(offsets)]
        states = k.new_empty(b, sum(map(len, starts)), H, *((V, K) if v_first else (K, V)))
        places = iter((states.mT if v_first else states).unbind(1))
        for i, chunks in enumerate(starts):
            state = k.new_zeros(b, H, K, V) if initial is None else initial[i : i + b]
            for first in chunks:
                if first > chunks.start:
                    options = {"initial_states": state, "return_final_states": True}
                    _, state = self._apply(delta_rule, slice(first - size, first), **options)
                next(places).copy_(state)
        return states

    def _apply(self, function: Callable[..., Any], at: int | slice, **options: Any) -> Any:
        """flash-linear-attention reads each input in its own dtype, under autocast too."""
        *main, g, beta = (x[:, at] for x in self.tokens)
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in main])
        options |= {"scale": self.scale, "normalize_qk": bool(self.normalize)}
        with full_precision(g):
            return function(*(x.to(dtype) for x in main), g, beta, **options)


def _check_keywords(given: dict[str, Any], known: tuple[str, ...], cp_context: Any = None) -> None:
    """Forks have keywords that change the result, so one that is set is never ignored."""
    if cp_context is not None:
        raise ValueError(
            "cp_context is given; it needs to be None. "
            "For context parallelism, call mixkern.distributed.delta_rule"
        )
    for name, value in given.items():
        if name not in known and value is not None and value is not False:
            raise TypeError(
                f"{name} is given; it needs to be left out, as mixkern cannot honour it"
            )


def _values_first(state_v_first: bool, given: dict[str, Any]) -> bool:
    if "transpose_state_layout" not in given:
        return state_v_first
    if state_v_first:
        raise ValueError(
            "transpose_state_layout is given; with state_v_first it needs to be left out"
        )
    if not torch.compiler.is_compiling():  # a warning would break the graph
        warnings.warn(
            "transpose_state_layout is now state_v_first", DeprecationWarning, stacklevel=3
        )
    return given["transpose_state_layout"]


def _check_tensors(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, gate_axes: str
) -> Arguments:
    args = Arguments()
    args.tensor("q", q, "b T Hk K", FLOATS)
    args.tensor("k", k, "b T Hk K", FLOATS)
    args.tensor("v", v, "b T Hv V", FLOATS)
    args.tensor("g", g, gate_axes, FLOATS)
    args.tensor("beta", beta, "b T Hv", FLOATS)
    return args


def _required(name: str, value: Tensor | None) -> Tensor:
    if value is None:
        raise ValueError(f"{name} is None; use_gate_in_kernel needs it")
    return value


def _gate(
    args: Arguments,
    g: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
) -> Tensor:
    """Models keep these parameters in several shapes, so only their sizes count."""

    def parameter(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        args.small(name, x, None)
        if x.numel() != math.prod(shape):
            raise ValueError(f"{name} has {x.numel()} values; it needs {math.prod(shape)}")
        return _widened(x).reshape(shape)

    g, heads = _widened(g), (g.shape[2], 1)[: g.ndim - 2]
    if dt_bias is not None:
        g = g + parameter("dt_bias", dt_bias, g.shape[2:])
    rate = 1.0 if A_log is None else parameter("A_log", A_log, heads).exp()
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()


def _beta(beta: Tensor, sigmoid: bool, doubled: bool) -> Tensor:
    if doubled and not sigmoid:
        raise ValueError("allow_neg_eigval is set; it needs use_beta_sigmoid_in_kernel too")
    if sigmoid:
        beta = _widened(beta).sigmoid()
    return 2 * beta if doubled else beta


def _keys_first(states: Tensor | None, v_first: bool) -> Tensor | None:
    Arguments().small(
        "initial_state", states, "sequences Hv V K" if v_first else "sequences Hv K V"
    )
    return states.mT if v_first and states is not None else states


def _widened(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype))
