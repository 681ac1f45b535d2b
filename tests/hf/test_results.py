"""A patched model gives what the stock eager one gives for each sequence alone."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, CompileConfig

from mixkern._core.accuracy import relative_error
from tests.hf import tiny
from tests.hf.survey import small_config
from tests.support import DEVICE

NAMES = tiny.DENSE + tiny.RECURRENT


@pytest.fixture(params=NAMES)
def stock(request):
    return tiny.build(request.param)


@pytest.fixture
def model(stock):
    return tiny.patched(stock)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(model, stock, side):
    tiny.check_logits(model, stock, side)


@torch.no_grad()
def test_padding_on_both_sides_and_an_empty_row(model, stock):
    ids, mask = tiny.batch(lengths=(33, 20, 0))
    mask[:, -4:] = 0
    out = model(ids, attention_mask=mask, position_ids=tiny.positions(mask)).logits
    assert out.isfinite().all()
    tiny.assert_close(out[mask.bool()], tiny.alone(stock, ids[:2], mask[:2]))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(17, 9, 2), (10, 10)], ids=["padded", "unpadded"])
def test_generation(model, stock, cache, lengths):
    tiny.check_generation(model, stock, lengths, cache_implementation=cache)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(33, 20, 5), (33,)], ids=["padded", "unmasked"])
def test_prompt_in_pieces(model, stock, static, lengths):
    tiny.check_pieces(model, stock, static, lengths)


def test_layers_that_run_on_the_last_queries_only():
    stock = tiny.from_config(small_config("gemma4_text"))
    tiny.check_generation(tiny.patched(stock), stock)


def test_beam_search(model, stock):
    lengths, options = (17, 9), dict(num_beams=3, max_new_tokens=6)
    ids, mask = tiny.batch("left", lengths)
    out = model.generate(ids, attention_mask=mask, **options)
    for row, length in enumerate(lengths):
        expected = stock.generate(ids[row, None, -length:], use_cache=False, **options)
        assert torch.equal(out[row, -length - 6 :], expected[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients(model, stock, side):
    tiny.check_gradients(model.train(), stock, side)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, stock, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.check_gradients(model.train(), stock, "right")


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
# On a GPU each further model costs kernel builds; these three have every kind of layer.
@pytest.mark.parametrize(
    "name", NAMES if DEVICE == "cpu" else ["gpt_oss", "mamba2", "qwen3_5_text"]
)
def test_bfloat16_error_is_within_twice_stocks(name, autocast):
    # Every expert is taken, since one near tie in a router outweighs all other errors.
    exact = tiny.build(name, **dict(num_experts_per_tok=4) if name in tiny.SLOW else {})
    ids, mask = tiny.batch()
    expected = tiny.alone(exact, ids, mask)
    seed = torch.randn_like(expected)
    expected.backward(seed)

    def gradient(model):
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    def errors(model):
        model.zero_grad()
        model.to(torch.float32 if autocast else torch.bfloat16)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            out = tiny.logits(model, ids, mask, use_cache=False)
        out.float().backward(seed)
        return relative_error(out, expected), relative_error(gradient(model), gradient(exact))

    for ours, theirs in zip(errors(tiny.patched(exact)), errors(copy.deepcopy(exact)), strict=True):
        assert ours <= 2 * theirs


@torch.no_grad()
def test_a_saved_model_loads_as_a_stock_one(model, stock, tmp_path):
    model.save_pretrained(tmp_path)
    assert "mixkern" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", experts_implementation="eager"
    )
    ids, _ = tiny.batch(lengths=(20,))
    assert torch.equal(loaded.to(DEVICE)(ids).logits, stock(ids).logits)


def test_no_tensor_is_tokens_by_tokens(model, stock):
    tokens = 600

    class Squares(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            for x in tree_leaves(out):
                self.count += torch.is_tensor(x) and sum(n >= tokens for n in x.shape) > 1
            return out

    def squares(model):
        ids, mask = tiny.batch("left", (tokens, 500))
        with Squares() as seen:
            model(ids, attention_mask=mask, labels=ids).loss.backward()
            options = dict(cache_implementation="static", disable_compile=True, max_new_tokens=2)
            model.generate(ids, attention_mask=mask, **options)
        return seen.count

    assert squares(model) == 0
    assert squares(stock) > 0 or stock.config.model_type == "mamba2"


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v4"])
@torch.no_grad()
def test_an_unpadded_decode_step_reads_its_mask_once(name, monkeypatch):
    model, (ids, mask) = tiny.patched(tiny.build(name)), tiny.batch(lengths=(6, 6))
    cache = model(ids[:, :5], use_cache=True)[tiny.CACHE]
    shapes = []
    monkeypatch.setattr(torch.Tensor, "all", lambda x: shapes.append(x.shape) or torch.all(x))
    model(ids[:, 5:], attention_mask=mask, **{tiny.CACHE: cache})
    assert shapes.count(mask.shape) == 1


@pytest.mark.compiles
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_compiles_as_one_graph(padded):
    stock = tiny.build("gpt_oss", num_hidden_layers=2)
    compiled = torch.compile(tiny.patched(stock), fullgraph=True, backend="aot_eager")
    ids, mask = tiny.batch(lengths=(33, 20 if padded else 33))
    out = compiled(
        ids,
        attention_mask=mask if padded else None,
        position_ids=tiny.positions(mask),
        use_cache=False,
    )
    tiny.assert_close(out.logits[mask.bool()], tiny.alone(stock, ids, mask))


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "lengths"), [("llama", (17, 9)), ("llama", (9,)), ("granitemoehybrid", (17, 9))]
)
def test_static_generation_compiles_once(name, lengths):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    stock = tiny.build(name)
    options = dict(cache_implementation="static", compile_config=config, disable_compile=False)
    tiny.check_generation(tiny.patched(stock), stock, lengths, **options)
    assert len(graphs) == 1
