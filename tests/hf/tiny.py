"""Tiny random models, and the comparisons that hold a patched one to its stock eager self."""

import copy
import inspect
import itertools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaModel, StaticCache

import mixkern
from mixkern._core.accuracy import relative_error
from tests.support import DEVICE

VOCAB, WINDOW = 96, 12
# transformers renamed this argument.
CACHE = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)
COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=48,
    # Sliding, full, sliding: generation cannot see a prompt's errors in the last layer.
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
MODELS = {
    "llama": {},
    "gemma2": dict(sliding_window=WINDOW, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gpt_oss": dict(sliding_window=WINDOW, num_local_experts=2, num_experts_per_tok=2),
}


def build(name, **settings):
    return from_config(AutoConfig.for_model(name, **COMMON | MODELS.get(name, {}) | settings))


@torch.no_grad()
def from_config(config):
    """Weights at unit gain: at the stock 0.02, attention is so flat that a wrong one passes."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, weight in model.named_parameters():
        if "sink" in name:
            weight.normal_(1.5)
        elif weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    return model.to(DEVICE).eval()


def patched(stock):
    model = copy.deepcopy(stock)
    mixkern.patch(model)
    return model


def batch(side="left", lengths=(33, 20, 5)):
    """Token ids and their padding mask."""
    ids = torch.randint(3, VOCAB, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return (ids * mask).to(DEVICE), mask.long().to(DEVICE)


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def logits(model, ids, mask, **options):
    """The logits of the real tokens, row after row."""
    out = model(ids, attention_mask=mask, position_ids=positions(mask), **options)
    return out.logits[mask.bool()]


def alone(stock, ids, mask):
    """What `logits` has to give: each row by itself, unpadded and uncached."""
    rows = [row[real.bool()][None] for row, real in zip(ids, mask, strict=True)]
    return torch.cat([stock(row, use_cache=False).logits[0] for row in rows])


def assert_close(out, expected, name="logits"):
    """Both sides are float32 through several layers, so this is the bound for gradients."""
    error = relative_error(out, expected)
    assert error <= 1e-4, f"{name}: error {error:.1e}"


@torch.no_grad()
def check_logits(model, stock, side):
    ids, mask = batch(side)
    assert_close(logits(model, ids, mask), alone(stock, ids, mask))


@torch.no_grad()
def check_generation(model, stock, lengths=(17, 9, 2), steps=5, **options):
    ids, mask = batch("left", lengths)
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    for row, length in enumerate(lengths):
        tokens = out.sequences[row, None, -length - steps : -1]
        expected = stock(tokens, use_cache=False).logits[0, -steps:]
        assert_close(torch.stack(out.logits)[:, row], expected)


@torch.no_grad()
def check_pieces(model, stock, static=False, lengths=(33, 20, 5)):
    ids, mask = batch("left", lengths)
    cache = StaticCache(model.config, max_cache_len=40) if static else None
    pieces = []
    for start, end in itertools.pairwise([0, 4, 5, 9, 27, 28, 33]):
        out = model(
            ids[:, start:end],
            attention_mask=None if mask.all() else mask[:, :end],
            position_ids=positions(mask)[:, start:end],
            use_cache=True,
            **{CACHE: cache},
        )
        cache = out[CACHE]
        pieces.append(out.logits)
    assert_close(torch.cat(pieces, 1)[mask.bool()], alone(stock, ids, mask))


def check_gradients(model, stock, side):
    ids, mask = batch(side)
    out, expected = logits(model, ids, mask, use_cache=False), alone(stock, ids, mask)
    seed = torch.randn_like(expected)
    out.backward(seed)
    expected.backward(seed)
    largest = max(p.grad.norm() for p in stock.parameters() if p.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        # A key's bias cancels in the softmax, so its gradient is rounding noise.
        if theirs.grad is not None and theirs.grad.norm() > 1e-5 * largest:
            assert_close(ours.grad, theirs.grad, name)
