"""`patch(model, fp8=True)`: what it takes, and that its cache is never stale."""

import copy
import io
from unittest import mock

import pytest
import torch

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.adapters import experts, fp8
from tests.hf import tiny
from tests.support import DEVICE


def in_fp8(stock):
    model = copy.deepcopy(stock).train()
    mixkern.patch(model, fp8=True)
    return model


def step(model):
    """The logits and the gradients."""
    model.zero_grad()
    ids = torch.arange(3, 43, device=DEVICE).view(2, 20)
    out = model(input_ids=ids, labels=ids, use_cache=False)
    out.loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return out.logits.detach(), torch.cat(gradients)


def assert_same(ours, theirs):
    for out, expected in zip(ours, theirs, strict=True):
        assert relative_error(out, expected) < 1e-5


def assert_near(ours, theirs):
    """FP8 moves results by several percent, and a wrong weight by all of their size."""
    for out, expected in zip(ours, theirs, strict=True):
        assert 0.01 < relative_error(out, expected) < 0.3


def assert_fresh(model):
    with (
        mock.patch.object(fp8, "cache_of", return_value=None),
        mock.patch.object(experts, "cache_of", return_value=None),
    ):
        expected = step(model)
    assert_same(step(model), expected)


def cached_bytes(model):
    states = [getattr(module, "_mixkern_state", None) for module in model.modules()]
    return sum(x.nbytes for x in {x for x in states if isinstance(x, mixkern.Float8Cache)})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"num_hidden_layers": 1}),
        ("gpt2", dict(num_hidden_layers=1, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)),
        ("gpt_oss", dict(num_hidden_layers=1, num_experts_per_tok=4)),
        ("mamba2", {}),
    ],
)
def test_it_trains_near_stock_and_evaluates_as_stock(name, settings):
    stock = tiny.build(name, **settings)
    model = in_fp8(stock)
    assert_near(step(model), step(stock.train()))
    tiny.check_logits(model.eval(), stock.eval(), "left")


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v32", "deepseek_v4"])
def test_the_report_names_what_runs_in_fp8(name):
    model = tiny.build(name).train()
    report = mixkern.patch(model, fp8=True)
    ran = set()

    def note(module, *_):
        ran.add(module)

    with mock.patch.object(fp8, "cache_of", note), mock.patch.object(experts, "cache_of", note):
        model(torch.arange(3, 23, device=DEVICE)[None])
    named = [entry.name for entry in report.replaced if "in FP8" in entry.operation]
    assert ran == set(map(model.get_submodule, named))
    assert {"o_proj", "o_b_proj"} & {path.rpartition(".")[2] for path in named}
    assert any(path.endswith(".experts") for path in named)
    assert not [x for x in named if any(word in x for word in ("indexer", "lm_head", "kv_b_proj"))]


def _optimize(model, **options):
    torch.optim.AdamW(model.parameters(), 0.05, **options).step()


def _write_data(model):
    for weight in model.parameters():
        weight.data.add_(0.05 * torch.randn_like(weight))


def test_every_change_of_the_weights_is_seen():
    model = in_fp8(tiny.build("mixtral", num_hidden_layers=1, num_local_experts=2))
    first = copy.deepcopy(model.state_dict())
    step(model)
    for change in (
        lambda: _optimize(model, fused=True),
        lambda: _optimize(model, foreach=True),
        lambda: _write_data(model.requires_grad_(False)),
        lambda: model.load_state_dict(first),
        lambda: model.bfloat16().float(),
    ):
        change()
        model.get_input_embeddings().requires_grad_()
        assert_fresh(model)
    assert cached_bytes(model) > 0


def test_the_cache_is_in_no_copy_and_goes_with_unpatch():
    stock = tiny.build("mixtral", num_hidden_layers=1, num_local_experts=2)
    model, file = in_fp8(stock), io.BytesIO()
    expected = step(model)
    assert model.state_dict().keys() == stock.state_dict().keys()
    torch.save(model, file)
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert cached_bytes(other) == 0
        assert_same(step(other), expected)
    assert cached_bytes(model) > 0
    mixkern.unpatch(model)
    assert cached_bytes(model) == 0
    assert_same(step(model), step(stock.train()))


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_and_its_merge(patch_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=16, init_lora_weights=False, target_modules="all-linear")
        return peft.get_peft_model(model, config).train()

    stock = tiny.build("llama", num_hidden_layers=1)
    if patch_first:
        model = with_lora(in_fp8(stock))
    else:
        model = with_lora(copy.deepcopy(stock))
        named = [x.name for x in mixkern.patch(model, fp8=True).replaced if "FP8" in x.operation]
        assert len(named) == 7 and all(path.endswith(".base_layer") for path in named)
    stock = with_lora(stock)
    assert_near(step(model), step(stock))
    model, stock = (x.merge_and_unload().requires_grad_() for x in (model, stock))
    assert_fresh(model)
    assert_near(step(model), step(stock))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(reentrant):
    model = in_fp8(tiny.build("mixtral", num_hidden_layers=1, num_local_experts=2))
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = step(model)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_same(step(model), expected)
        assert_fresh(model)


@pytest.mark.compiles
def test_it_compiles_whole():
    stock = tiny.build("mixtral", num_hidden_layers=1, num_local_experts=2)
    model = in_fp8(stock)
    expected = step(model)
    model.compile(fullgraph=True, backend="aot_eager")
    ours = step(model)
    assert_near(ours, step(stock.train()))
    # A last bit's difference in a norm can round an activation the other way.
    assert all(relative_error(*pair) < 0.01 for pair in zip(ours, expected, strict=True))


def test_offloaded_weights_are_not_cached():
    accelerate = pytest.importorskip("accelerate")
    model, ids = in_fp8(tiny.build("llama", num_hidden_layers=1)), tiny.batch()[0]
    expected = copy.deepcopy(model)(ids).logits
    accelerate.cpu_offload(model, torch.device(DEVICE))
    assert_same([model(ids).logits], [expected])
    assert cached_bytes(model) == 0
