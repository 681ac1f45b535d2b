"""The sparse models, patched, give what the stock eager ones give for each sequence alone."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CompileConfig, DynamicCache

import mixkern
from mixkern._core.accuracy import relative_error
from tests.hf import tiny
from tests.support import DEVICE


@pytest.fixture(params=tiny.SPARSE)
def stock(request):
    return tiny.build(request.param)


@pytest.fixture
def model(stock):
    return tiny.patched(stock)


@torch.no_grad()
def test_every_attention_layer_is_replaced_until_unpatched(stock):
    model, (ids, _) = copy.deepcopy(stock), tiny.batch(lengths=(20,))
    replaced = [x.name for x in mixkern.patch(model).replaced if "sparse_attention" in x.operation]
    sparse = [i for i, kind in enumerate(model.config.layer_types) if kind != "linear_attention"]
    assert replaced == [f"model.layers.{i}.self_attn" for i in sparse]
    mixkern.unpatch(model)
    assert torch.equal(model(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(model, stock, side):
    tiny.check_logits(model, stock, side)


@torch.no_grad()
def test_padding_on_both_sides_an_empty_row_and_no_positions(model, stock):
    ids, mask = tiny.batch(lengths=(33, 22, 0))
    mask[:, -3:] = 0
    out = model(ids, attention_mask=mask).logits
    assert out.isfinite().all()
    tiny.assert_close(out[mask.bool()], tiny.alone(stock, ids[:2], mask[:2]))


@pytest.mark.parametrize("length", [1, 3, 12])
@torch.no_grad()
def test_sequences_too_short_to_choose_from(model, stock, length):
    ids, mask = tiny.batch(lengths=(length, length))
    tiny.assert_close(model(ids).logits.flatten(0, 1), tiny.alone(stock, ids, mask))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(21, 14, 2), (10, 10)], ids=["padded", "unpadded"])
def test_generation(model, stock, cache, lengths):
    tiny.check_generation(model, stock, lengths, steps=10, cache_implementation=cache)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(33, 20, 5), (33,)], ids=["padded", "unmasked"])
def test_prompt_in_pieces(model, stock, static, lengths):
    tiny.check_pieces(model, stock, static, lengths)


def test_beam_search(model, stock):
    lengths, options = (21, 10), dict(num_beams=3, max_new_tokens=9)
    ids, mask = tiny.batch("left", lengths)
    options |= dict(return_dict_in_generate=True, output_scores=True)
    out = model.generate(ids, attention_mask=mask, **options)
    for row, length in enumerate(lengths):
        expected = stock.generate(ids[row, None, -length:], use_cache=False, **options)
        assert torch.equal(out.sequences[row, -length - 9 :], expected.sequences[0])
        tiny.assert_close(out.sequences_scores[row], expected.sequences_scores[0])


def test_assisted_decoding_crops_the_cache(model, stock):
    if "linear_attention" in stock.config.layer_types and tiny.CACHE != "cache":
        pytest.skip("transformers 5.17 cannot roll a state back")
    ids = tiny.batch(lengths=(7,))[0].repeat(1, 3)
    options = dict(max_new_tokens=12, do_sample=False)
    out = model.generate(ids, prompt_lookup_num_tokens=5, **options)
    assert torch.equal(out, stock.generate(ids, use_cache=False, **options))


@pytest.mark.parametrize("marks", [("position_ids",), ("seq_idx",), ("cu_seq_lens_q",)])
def test_packing(model, stock, marks):
    tiny.check_packing(model, stock, marks, use_cache=True)


@torch.no_grad()
def test_packing_in_padded_rows(model, stock):
    lengths = (22, 9, 3, 25)
    inputs, ids, mask = tiny.packed(lengths)
    rows = {name: nn.functional.pad(x, (0, 3)).view(2, 31) for name, x in inputs.items()}
    real = (torch.arange(62, device=DEVICE) < sum(lengths)).view(2, 31)
    out = model(**rows, attention_mask=real.long()).logits
    tiny.assert_close(out[real], tiny.alone(stock, ids, mask))


@pytest.mark.parametrize("side", ["left", "right", "packed"])
def test_gradients(model, stock, side):
    tiny.check_gradients(model.train(), stock, side)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, stock, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.check_gradients(model.train(), stock, "packed")


class Lora(nn.Module):
    """As PEFT wraps a layer: `weight` is still the base's alone."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.update = nn.Sequential(
            nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features)
        ).to(DEVICE)

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return self.base(x) + self.update(x)


def test_lora_on_every_linear_layer(model, stock):
    for one in (model, stock):
        torch.manual_seed(1)
        for parent in [m for name, m in one.named_modules() if "self_attn" in name]:
            for name, child in list(parent.named_children()):
                if type(child) is nn.Linear:
                    setattr(parent, name, Lora(child))
    tiny.check_gradients(model.train(), stock, "left")


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("name", tiny.SPARSE)
@torch.no_grad()
def test_bfloat16_error_is_within_twice_stocks(name, autocast):
    exact = tiny.build(name)
    ids, mask = tiny.batch(lengths=(33,) * 4)
    expected = tiny.alone(exact, ids, mask)

    def error(model):
        """The median token's: a few tokens choose other keys or experts, on either side."""
        model.to(torch.float32 if autocast else torch.bfloat16)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            out = tiny.logits(model, ids, mask)
        return torch.tensor(list(map(relative_error, out, expected))).median()

    assert error(tiny.patched(exact)) <= 2 * error(copy.deepcopy(exact))


def test_training_and_generating_under_autocast(model):
    ids, mask = tiny.batch()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(ids, attention_mask=mask, labels=ids).loss
        assert model.generate(ids, attention_mask=mask, max_new_tokens=3).shape[1] == 36
    loss.backward()
    for name, weight in model.named_parameters():
        assert weight.grad is None if "indexer" in name else weight.grad.isfinite().all(), name


def test_the_largest_tensor_grows_no_faster_than_the_tokens(model):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            for x in filter(torch.is_tensor, tree_leaves(out)):
                self.size = max(self.size, x.untyped_storage().nbytes())
            return out

    def largest(tokens):
        ids, mask = tiny.batch("left", (tokens - 5, tokens))
        with torch.no_grad(), Largest() as seen:
            model(ids, attention_mask=mask)
        return seen.size

    assert largest(2048) <= 2.1 * largest(1024)


@pytest.mark.parametrize("name", tiny.SPARSE)
def test_attention_dropout_is_refused_in_training(name):
    model, (ids, _) = tiny.patched(tiny.build(name, attention_dropout=0.1)), tiny.batch()
    with pytest.raises(ValueError, match="attention dropout"):
        model.train()(ids)


def test_v4_refuses_a_cache_without_its_layers():
    stock = tiny.build("deepseek_v4", layer_types=["heavily_compressed_attention"] * 3)
    model, (ids, _) = tiny.patched(stock), tiny.batch()
    with pytest.raises(ValueError, match=r"a cache without compressed layers"):
        model(ids, **{tiny.CACHE: DynamicCache()})


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "glm5_next_text"])
def test_static_generation_compiles_without_breaks(name):
    stock = tiny.build(name)
    model = tiny.patched(stock)
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    options = dict(cache_implementation="static", compile_config=config, disable_compile=False)
    tiny.check_generation(model, stock, (21, 9), steps=3, **options)
