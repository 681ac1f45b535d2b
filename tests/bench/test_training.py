import contextlib

import pytest
import torch

from mixkern.bench import published
from mixkern.bench.cases import choose
from mixkern.bench.run import run_case
from tests.bench.support import CPU


@pytest.mark.parametrize(
    ("name", "layers", "billions"),
    [
        ("qwen3-8b", 36, 8.19),
        ("qwen3-0.6b", 28, 0.6),
        ("qwen3-30b-a3b", 48, 30.53),
        ("qwen3.5-9b", 32, 8.95),
        ("gpt-oss-20b", 24, 20.91),
        ("gpt-oss-120b", 36, 116.83),
        ("mamba2-2.7b", 64, 2.7),
    ],
)
def test_a_model_has_its_published_size(name, layers, billions):
    meta = CPU._replace(device=torch.device("meta"), dtype=torch.bfloat16, reduced=None)
    assert round(published.build(name, layers, meta).num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize(
    "name", ["train-qwen3-8b-fp8", "train-qwen3.5-9b", "train-gpt-oss-20b", "lora-qwen3-8b"]
)
def test_a_case_is_right_before_and_after_its_timing(name):
    if name.startswith("lora"):
        pytest.importorskip("peft")
    row = run_case(choose([name])[0], CPU, True, lambda _: None)
    for result in row.ours, *(row.peers or [row.baseline]):
        assert result.status == "ok" and result.ms > 0, result


@pytest.mark.slow
def test_lora_on_packed_experts_is_right_and_counts_all_memory():
    pytest.importorskip("peft")
    case = choose(["lora-gpt-oss-20b-mxfp4"])[0]
    row = run_case(case, CPU, True, lambda _: None)
    assert row.ours.status == "ok" and row.ours.ms > 0, row.ours
    work = case.prepare(CPU._replace(dtype=torch.bfloat16))
    assert row.ours.mib * 2**20 > -work.uncounted > 0

    @contextlib.contextmanager
    def skewed():
        with work.call() as model:
            model.get_base_model().model.layers[0].mlp.experts.scaling["default"] *= 1.5
            yield model

    assert all(x.value <= x.bound for x in work.check(work.call))
    wrong = [x.name for x in work.check(skewed) if x.value > x.bound]
    assert {"gradient of down_proj.lora_A", "gradient of down_proj.lora_B"} <= set(wrong)


def test_the_check_catches_a_wrong_layer():
    work = choose(["train-qwen3-30b-a3b"])[0].prepare(CPU)

    @contextlib.contextmanager
    def skewed():
        with work.call() as model:
            model.model.layers[1].self_attn.scaling *= 1.1
            yield model

    (right,), (wrong,) = work.check(work.call), work.check(skewed)
    assert right.value <= right.bound < wrong.value
