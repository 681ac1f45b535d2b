"""What a capture does to CUDA's state, on a mock that needs no GPU."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

from mixkern.hf.decoding import graphs


@pytest.fixture
def cuda(monkeypatch):
    """PyTorch's names and signatures, with nothing behind them."""
    cuda = mock.Mock(spec=torch.cuda)
    cuda.get_device_properties.return_value = mock.Mock(total_memory=80 << 30)
    cuda.memory_reserved.return_value = 0
    cuda.device = cuda.stream = lambda _: contextlib.nullcontext()
    cuda.default_generators = [mock.Mock(spec=torch.Generator)]
    cuda.made, kind = [], torch.cuda.CUDAGraph

    def make():
        cuda.made.append(mock.create_autospec(kind, instance=True))
        return cuda.made[-1]

    cuda.CUDAGraph = make
    stand_in = mock.Mock(cuda=cuda, OutOfMemoryError=torch.OutOfMemoryError)
    monkeypatch.setattr(graphs, "torch", stand_in)
    monkeypatch.setattr(graphs, "_failed", [])
    monkeypatch.setattr(graphs, "stop_allocating_to", mock.Mock())
    return cuda


def pool_of(graph):
    return graph.capture_begin.call_args.kwargs["pool"]


def test_graphs_share_a_pool_until_it_is_large(cuda):
    capturer = graphs.Capturer(torch.device("cuda", 0))
    cuda.memory_reserved.side_effect = [0, 1 << 20, 0, 1 << 30, 0, 0]
    sizes = [capturer.capture(lambda: None).nbytes for _ in range(3)]
    first, second, third = cuda.made
    assert sizes == [0, (1 << 30) + (1 << 20), 0]
    assert pool_of(second) is first.pool.return_value
    assert pool_of(third) is cuda.graph_pool_handle.return_value
    assert (cuda.Stream.call_count, cuda.empty_cache.call_count) == (2, 1)


def test_the_generator_has_its_own_state_again_before_the_step_runs(cuda):
    (generator,), seen = cuda.default_generators, []
    capturer = graphs.Capturer(torch.device("cuda", 0))
    capturer.capture(lambda: seen.extend(generator.graphsafe_set_state.call_args_list))
    states = generator.clone_state.return_value, generator.graphsafe_get_state.return_value
    assert seen == [*map(mock.call, states)]


def test_a_capture_that_runs_out_of_memory_ends_and_is_tried_again(cuda):
    run = mock.Mock(side_effect=[torch.OutOfMemoryError(), None])
    graph = graphs.Capturer(torch.device("cuda", 0)).capture(run)
    assert graph.replay is cuda.made[1].replay
    assert cuda.made[0].capture_end.called and cuda.empty_cache.called


def test_a_capture_that_cannot_end_gives_up_its_pool(cuda):
    def spoil():
        cuda.made[0].capture_end.side_effect = RuntimeError("invalidated")

    capturer = graphs.Capturer(torch.device("cuda", 0))
    with pytest.raises(RuntimeError, match="invalidated"):
        capturer.capture(spoil)
    graphs.stop_allocating_to.assert_called_once_with(capturer.device, pool_of(cuda.made[0]))
    assert graphs._failed == cuda.made and capturer.latest is None and gc.isenabled()
