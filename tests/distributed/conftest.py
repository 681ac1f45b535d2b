"""Gloo processes on loopback, started once for all the tests, because that takes seconds."""

import contextlib
import datetime
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.support import DEVICE

WORLD = 4
PATIENCE = datetime.timedelta(minutes=3)  # a rank may be compiling kernels
# What takes a rank longest to import. Not mixkern: the fork server lacks pytest's sys.path.
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.models.llama.modeling_llama",
]
_groups = {}


def _join(rank, world, path, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    torch.set_num_threads(1)
    store = dist.FileStore(path, world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=PATIENCE)


def _make_groups():
    # The last ranks, so that a rank's number in its group is not its global one.
    _groups.update({n: dist.new_group(range(WORLD - n, WORLD), PATIENCE) for n in (1, 2, 3, 4)})


def _call(size, function, args, options):
    torch.manual_seed(0)
    return function(_groups[size], *args, **options)


def _on_each(pools, *call):
    return [one.result() for one in [pool.submit(*call) for pool in pools]]


@contextlib.contextmanager
def _ranks(folder, environments):
    """A pool of one process for each rank. Without a GPU they share their imports."""
    # Those imports look for a GPU, after which a forked process cannot use it.
    context = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
    context.set_forkserver_preload(PRELOADED)
    world, path = len(environments), str(folder / "store")
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _join, (rank, world, path, env)))
            for rank, env in enumerate(environments)
        ]
        _on_each(pools, int)
        yield pools


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """`on_ranks(n, function, ...)` calls `function(group, ...)` on n ranks. It gives a list."""
    with _ranks(tmp_path_factory.mktemp("gloo"), [{}] * WORLD) as pools:
        _on_each(pools, _make_groups)

        def call(size, function, *args, **options):
            return _on_each(pools[-size:], _call, size, function, args, options)

        yield call


@pytest.fixture(scope="session")
def on_both(tmp_path_factory):
    """`on_both(function, ...)` calls it in a world of two ranks on the CPU, as torchrun makes."""
    places = [{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # or each rank would want a GPU of its own
            pools = stack.enter_context(_ranks(tmp_path_factory.mktemp("gloo"), places))
        yield lambda *call: _on_each(pools, *call)
