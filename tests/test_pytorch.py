"""Every function and registered op under PyTorch's op checks, compiler, graphs and threads."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import mixkern
from tests.calls import CALLS
from tests.ops.attention.cases import inputs as attention_inputs
from tests.ops.recurrent.cases import scan_inputs
from tests.ops.sparse.inputs import indexer_inputs
from tests.support import assert_accurate, deterministic, replayed

pytestmark = pytest.mark.compiles
every_call = pytest.mark.parametrize("name", CALLS)


def copied(values):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), values)


def outcome(call, function, inputs):
    """The results, the inputs that were written, and the gradients."""
    leaves = [x for x in inputs.values() if call.differentiable and x.is_floating_point()]
    for x in leaves:
        x.requires_grad_()
    results = [x for x in tree_leaves(function(**inputs)) if x is not None]
    grads = []
    if leaves:
        loss = sum(x.sin().sum() for x in results)
        grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [*results, *(inputs[name] for name in call.written), *grads]


def assert_alike(got, expected):
    for out, want in zip(got, expected, strict=True):
        if want.is_floating_point():
            assert_accurate(out, want, torch.float32)
        else:
            assert torch.equal(out, want)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "mixkern":
            self.seen[op] = copied(args)
        return op(*args, **(kwargs or {}))


def ops_of(call):
    with Recorder() as recorder:
        outcome(call, call.function, call.inputs(21))
    return recorder.seen


def test_the_calls_reach_every_function_and_every_op():
    public = {name for name in mixkern.__all__ if inspect.isfunction(getattr(mixkern, name))}
    assert public - CALLS.keys() == {"patch", "unpatch", "from_pretrained", "save", "load"}
    registered = {op for op in torch._C._dispatch_get_all_op_names() if op.startswith("mixkern::")}
    assert {op.name() for call in CALLS.values() for op in ops_of(call)} == registered


@every_call
def test_opcheck(name):
    for op, args in ops_of(CALLS[name]).items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@every_call
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_length(name, compiler):
    call = CALLS[name]
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend=compiler)
    for T, stance in (21, "default"), (45, "fail_on_recompile"):
        inputs = call.inputs(T)
        expected = outcome(call, call.function, copied(inputs))
        with torch.compiler.set_stance(stance):
            assert_alike(outcome(call, compiled, copied(inputs)), expected)


@every_call
@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_inputs(name):
    call = CALLS[name]
    held, new = call.inputs(21), call.inputs(21)
    replay = replayed(
        lambda: outcome(call, call.function, {k: x.detach() for k, x in held.items()})
    )
    for key, x in new.items():
        held[key].copy_(x)
    assert_alike(replay(), outcome(call, call.function, new))


def in_a_new_thread(function):
    # The CPU's BLAS sums in an order that depends on its threads, which each thread sets anew.
    threads = (torch.get_num_threads(),)
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=threads) as thread:
        return thread.submit(function).result()


@every_call
def test_deterministic_mode_repeats_bit_for_bit_in_any_thread(name):
    call = CALLS[name]
    inputs = call.inputs(21)
    first, second = (partial(outcome, call, call.function, copied(inputs)) for _ in range(2))
    with deterministic():
        torch.testing.assert_close(first(), in_a_new_thread(second), rtol=0, atol=0, equal_nan=True)


# On Hopper these make tensor descriptors, which takes a CUDA context, before they launch anything.
WITH_DESCRIPTORS = {
    "attention": lambda: attention_inputs(B=1, Tq=2048, Tk=2048),
    "ssd": lambda: scan_inputs(T=256, P=64, N=128, dtype=torch.bfloat16) | {"dt_softplus": True},
    "indexer_scores": lambda: indexer_inputs(16, 512, 32, 128, torch.bfloat16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_DESCRIPTORS)
def test_a_new_threads_first_call_at_shapes_already_seen(name):
    call = partial(getattr(mixkern, name), **WITH_DESCRIPTORS[name]())
    expected = call()
    for _ in range(2):  # now there is a plan, and cached memory for its results
        call()
    assert torch.equal(in_a_new_thread(call), expected)
