import itertools

import pytest
import torch

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern._versions import packages
from mixkern.bench.cases import CASES, FAMILIES, attention, choose
from mixkern.bench.cases.ssd import document_offsets
from mixkern.bench.checking import spans, spread
from mixkern.bench.measure import peak_bytes
from tests.bench.support import CPU

LONG = ("ssd-long", "gdn-long", "gdn-128k")


def failing(errors):
    return [error.name for error in errors if not error.value <= error.bound]


def spoiled(call, end):
    """The call, with the first or last entry of its main result wrong."""

    def wrong():
        results = call()
        main, *rest = results if isinstance(results, tuple) else (results,)
        main = main.clone()
        main.detach()[(end,) * main.ndim].nan_to_num_(0, 0, 0).add_(100)
        return (main, *rest) if rest else main

    return wrong


@pytest.mark.parametrize("name", CASES)
def test_a_check_passes_the_right_result_and_sees_both_ends(name):
    work = CASES[name].prepare(CPU)
    errors = work.check(work.call)
    assert errors and not failing(errors)
    assert any("gradient" in error.name for error in errors) == name.endswith("+bwd")
    assert failing(work.check(spoiled(work.call, 0)))
    assert failing(work.check(spoiled(work.call, -1)))


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(LONG)])
def test_peers_compute_the_same(name):
    work = CASES[name].prepare(CPU)
    for peer in work.peers:
        try:
            errors = work.check(peer.call) if not peer.less else []
        except ModuleNotFoundError as error:
            pytest.skip(str(error))
        if (name, peer.name) == ("quant-nvfp4", "torchao"):  # it scales in another order
            assert errors[0].value < 0.01
        else:
            assert not failing(errors), peer.name


@pytest.mark.parametrize("name", ["ssd-small+bwd", "ssd-conv+bwd", "ssd-norm+bwd"])
def test_a_wrong_gradient_of_any_input_shows(name):
    work = CASES[name].prepare(CPU)

    def skewed():
        out = work.call()
        out.register_hook(lambda grad: 1.001 * grad)
        return out

    errors = work.check(skewed)
    assert failing(errors) == [error.name for error in errors[1:]]
    assert len(work.timed(work.call)()) == work.calls * (len(errors) - 1)


@pytest.mark.parametrize("version", [None, "5.9.0"])
@pytest.mark.parametrize("name", ["ssd-small", "moe-oss-mxfp4"])
def test_a_transformers_that_is_too_old_counts_as_not_installed(monkeypatch, name, version):
    monkeypatch.setattr(packages, "installed", lambda _: version)
    with pytest.raises(ModuleNotFoundError, match="it needs transformers 5"):
        CASES[name].prepare(CPU).peers[0].call()


def test_the_peer_of_the_experts_takes_its_grouped_path():
    (peer,) = CASES["moe-oss-mxfp4"].prepare(CPU).peers
    with torch.profiler.profile() as profile:
        peer.call()
    assert any("grouped_mm" in event.name for event in profile.events())


@pytest.mark.parametrize(("name", "at"), [("ssd-long", 1000), ("gdn-long", 150)])
def test_a_scan_that_forgets_its_state_midway_shows(name, at):
    work = CASES[name].prepare(CPU)
    cut = torch.tensor([0, at, CASES[name].small["T"]])
    assert failing(work.check(lambda: work.call(cu_seqlens=cut)))


@pytest.mark.parametrize("name", ["ssd-packed", "gdn-packed", "kda-packed"])
def test_a_scan_that_leaks_between_documents_shows(name):
    work = CASES[name].prepare(CPU)
    assert failing(work.check(lambda: work.call(cu_seqlens=None)))


def test_the_delta_rules_memory_is_linear_in_the_length():
    works = [CASES[name].prepare(CPU) for name in ("gdn-long+bwd", "gdn-128k+bwd")]
    short, long = (peak_bytes(work.timed(work.call), CPU) for work in works)
    assert short < long <= 4.4 * short


@pytest.mark.compiles
@pytest.mark.parametrize(("with_sinks", "softcap"), [(True, None), (False, 2.0)])
def test_flex_computes_the_same_and_compiles_once_for_any_window(monkeypatch, with_sinks, softcap):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        attention, "compiled", lambda f: torch.compile(f, backend=backend, fullgraph=True)
    )
    for window in (256, 32):
        q, k, v = (torch.randn(1, 256, heads, 16) for heads in (4, 2, 2))
        sinks = torch.randn(4) if with_sinks else None
        peer = attention.flex(*(x.transpose(1, 2) for x in (q, k, v)), sinks, window, softcap)
        expected = mixkern.attention(
            q, k, v, causal=True, window=window, sinks=sinks, softcap=softcap, backend="reference"
        )
        assert relative_error(peer.call(), expected) < 2e-5
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "flops", "moved"),
    [
        ("attn-plain", 4 * 32 * 128 * 8192 * 8193 // 2, None),
        ("attn-window", 4 * 64 * 64 * (8192 * 128 - 128 * 127 // 2), None),
        ("sparse-v32", 2 * 4096 * 128 * 2048 * (576 + 512), None),
        ("ssd-norm", None, 2 * (3 * 32768 + 1) * 5120),
        ("ssd-norm+bwd", None, 2 * (8 * 32768 + 3) * 5120),
        ("quant-mxfp8", None, 32 * 1024 * (3 * 4096 + 128)),
    ],
)
def test_work_at_full_size(name, flops, moved):
    meta = CPU._replace(device=torch.device("meta"), dtype=torch.bfloat16, reduced=None)
    with meta.device:
        work = CASES[name].prepare(meta)
    assert (work.flops, work.bytes) == (flops, moved)


def test_documents_fill_the_row_and_reach_both_extremes():
    offsets = document_offsets(32768, 4096)
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    assert (sum(lengths), min(lengths), max(lengths)) == (32768, 1, 4096)
    assert offsets == document_offsets(32768, 4096)


def test_samples_reach_both_ends_and_never_overlap():
    assert spread(1, 3) == [0]
    assert spread(10, 4) == [0, 3, 6, 9]
    for length in range(1, 40):
        covered = [i for span in spans(length, 3, 5) for i in range(span.start, span.stop)]
        assert covered == sorted(set(covered))
        assert (covered[0], covered[-1], len(covered)) == (0, length - 1, min(length, 15))


def test_choosing_keeps_the_order_and_drops_repeats():
    chosen = choose(["topk", "ssd-2.7b", "sparse"])
    rest = [case.name for case in FAMILIES["sparse"] if case.name != "topk"]
    assert [case.name for case in chosen] == ["topk", "ssd-2.7b", *rest]
