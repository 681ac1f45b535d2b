import pytest

from mixkern.bench.cases import CASES
from tests.bench.support import CPU


def test_the_benchmarks_peer_computes_the_same_layer():
    """It is transformers' gpt-oss layer, so this is also a second opinion on the reference."""
    pytest.importorskip("transformers")
    work = CASES["moe-oss-mxfp4"].prepare(CPU)
    (error,) = work.check(work.peers[0].call)
    assert error.value <= error.bound
