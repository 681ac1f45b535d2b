import pytest
import torch

from mixkern.bench.architectures import SETTINGS, stock_and_patched
from mixkern.bench.cases import CASES, choose
from tests.bench.support import CPU


def test_models_run_only_when_named():
    names = {case.name for case in choose(["models"])}
    assert len(names) == 10 + 4 + 11 + 16 + 13 and not names & set(CASES)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_builds_at_full_width_and_shares_its_weights(name):
    from tests.hf import tiny

    tiny.skip_if_too_old(tiny.config(name))
    meta = CPU._replace(device=torch.device("meta"), dtype=torch.bfloat16, reduced=None)
    stock, patched = stock_and_patched(name, meta)
    assert 5e7 < stock.num_parameters() < 3e9
    assert all(a is b for a, b in zip(stock.parameters(), patched.parameters(), strict=True))
    assert stock.config._attn_implementation != "mixkern" == patched.config._attn_implementation


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gpt_oss-train", "gemma2-b1-128", "deepseek_v4-b1-8192"])
def test_a_check_passes_the_model_and_catches_wrong_logits(name, dtype, monkeypatch):
    from tests.hf import tiny

    tiny.skip_if_too_old(tiny.config(name.split("-")[0]))
    monkeypatch.setattr("mixkern.bench.cases.models._PIECE", 56)
    work = choose([name])[0].prepare(CPU._replace(dtype=dtype))

    def skewed():
        out = work.call()
        for logits in out.logits:
            logits.mul_(1.2)
        return out

    (right,), (wrong,) = work.check(work.call), work.check(skewed)
    assert right.value <= right.bound < wrong.value
