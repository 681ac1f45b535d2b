"""Tiny random models, and the comparisons that hold a patched one to its stock eager self."""

import copy
import inspect
import itertools

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaModel, StaticCache

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.architectures import config_refusal
from tests.hf.glm_head import Glm5NextForCausalLM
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
_MAMBA = dict(mamba_n_heads=8, mamba_d_head=16, mamba_n_groups=2, mamba_d_state=16)
_MAMBA |= dict(mamba_chunk_size=16)
_MOE = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
# With few index heads ReLU often zeroes them all, and ties decide the top k.
_INDEX = dict(index_n_heads=16, index_head_dim=32, q_lora_rank=32, **_MOE)
_LATENT = _INDEX | dict(num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=16, index_topk=12)
_LATENT |= dict(
    qk_nope_head_dim=32, v_head_dim=32, first_k_dense_replace=1, n_group=1, topk_group=1
)
_HYBRID = ["linear_attention", "full_attention", "linear_attention"]
_CONVOLVING = ["conv", "full_attention", "conv"]
_DELTA = dict(layer_types=_HYBRID, linear_num_key_heads=2, linear_num_value_heads=4)
_DELTA |= dict(linear_key_head_dim=16, linear_value_head_dim=32)
_QWEN_MOE = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
_QWEN_MOE |= dict(shared_expert_intermediate_size=32)
_KIMI = dict(layer_types=_HYBRID, mlp_layer_types=["dense", "sparse", "sparse"], n_group=1)
_KIMI |= dict(num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, topk_group=1)
_KIMI |= dict(num_key_value_heads=4, kv_lora_rank=32, qk_rope_head_dim=16)
_KIMI |= dict(qk_nope_head_dim=16, v_head_dim=16)
MODELS = {
    "llama": {},
    "gemma2": dict(sliding_window=WINDOW, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gpt_oss": dict(
        sliding_window=WINDOW, num_local_experts=4, num_experts_per_tok=2, intermediate_size=32
    ),
    "mamba2": dict(num_hidden_layers=2, num_heads=8, n_groups=2, state_size=16, chunk_size=16),
    "bamba": dict(_MAMBA, attn_layer_indices=[1]),
    "granitemoehybrid": dict(
        _MAMBA,
        mamba_n_groups=1,  # as published, which the oldest transformers gets right
        layer_types=_HYBRID,
        num_local_experts=4,
        intermediate_size=32,
        shared_intermediate_size=32,
        attention_multiplier=0.2,
    ),
    "nemotron_h": dict(
        _MOE,
        num_hidden_layers=5,
        layers_block_type=["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        mamba_num_heads=8,
        mamba_head_dim=16,
        n_groups=2,
        ssm_state_size=16,
        chunk_size=16,
        moe_shared_expert_intermediate_size=32,
    ),
    "falcon_h1": dict(
        _MAMBA,
        num_hidden_layers=2,
        mamba_d_ssm=128,
        ssm_in_multiplier=0.8,
        ssm_multipliers=[0.5, 1.2, 0.7, 1.5, 0.9],
    ),
    "zamba2": dict(
        layers_block_type=["linear_attention", "hybrid", "linear_attention"],
        num_attention_heads=8,
        num_key_value_heads=4,
        n_mamba_heads=8,
        mamba_ngroups=2,
        mamba_d_state=16,
        chunk_size=16,
        adapter_rank=8,
        use_mem_rope=True,
    ),
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_MOE,
    "qwen3_next": _DELTA | _QWEN_MOE,
    "olmo_hybrid": _DELTA | dict(linear_key_head_dim=24, linear_value_head_dim=48),
    "kimi_linear": dict(_KIMI, linear_num_heads=2, linear_head_dim=16),
    "bailing_hybrid": dict(_KIMI, kda_lower_bound=-0.5),
    "lfm2": dict(layer_types=_CONVOLVING, conv_bias=True),
    "lfm2_moe": dict(
        layer_types=_CONVOLVING,
        num_dense_layers=1,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
    ),
    "deepseek_v32": dict(_LATENT, num_hidden_layers=2),
    "glm_moe_dsa": dict(_LATENT, indexer_types=["full", "shared", "full"]),
    "glm5_next_text": dict(
        _LATENT,
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention", "full_attention", "linear_attention"],
        indexer_types=["full", "full", "shared", "full"],
        mlp_layer_types=["dense", "sparse", "dense", "dense"],
        qk_rope_head_dim=0,
        index_topk=8,
        index_kpool=4,
        linear_num_heads=2,
        linear_head_dim=16,
        linear_lower_bound=-0.5,
        hc_mult=2,
        hc_sinkhorn_iters=2,
        swiglu_limit=2.0,
    ),
    "deepseek_v4": dict(
        _INDEX,
        intermediate_size=32,
        num_key_value_heads=1,
        head_dim=64,
        partial_rotary_factor=0.25,
        sliding_window=WINDOW,
        index_topk=4,
        o_groups=2,
        o_lora_rank=16,
        hc_mult=2,
        hc_sinkhorn_iters=2,
        swiglu_limit=2.0,
        layer_types=[
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        mlp_layer_types=["hash_moe", "moe", "moe"],
    ),
}
DENSE = ["llama", "gemma2", "gpt_oss"]
DELTA = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid"]
DELTA += ["kimi_linear", "bailing_hybrid"]
RECURRENT = ["mamba2", "bamba", "granitemoehybrid", "nemotron_h", "falcon_h1", "zamba2"]
RECURRENT += [*DELTA, "lfm2", "lfm2_moe"]
SPARSE = ["deepseek_v32", "glm_moe_dsa", "deepseek_v4", "glm5_next_text"]
# One model for each kind of layer.
KINDS = ["gpt_oss", "granitemoehybrid", "glm_moe_dsa", "deepseek_v4"]
KINDS += ["qwen3_5_text", "kimi_linear", "lfm2_moe"]
# Every test that takes one of these as a parameter is slow.
SLOW = [*DELTA[1:], "lfm2_moe", "glm5_next_text"]


def config(name, **settings):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return AutoConfig.for_model(name, **copy.deepcopy(COMMON | MODELS.get(name, {}) | settings))


def build(name, **settings):
    return from_config(config(name, **settings))


def skip_if_too_old(config):
    if "install 'transformers" in (reason := config_refusal(config) or ""):
        pytest.skip(f"{config.model_type} {reason}")


def from_config(config):
    skip_if_too_old(config)
    torch.manual_seed(0)
    make = AutoModelForCausalLM.from_config
    if config.model_type == "glm5_next_text":
        make = Glm5NextForCausalLM._from_config
    options = dict(attn_implementation="eager", experts_implementation="eager")
    return randomize(make(config, dtype=torch.float32, **options))


@torch.no_grad()
def randomize(model):
    """Weights at unit gain: at the stock 0.02, attention is so flat that a wrong one passes."""
    for name, weight in model.named_parameters():
        if "sink" in name:
            weight.normal_(1.5)
        elif name.endswith("A_log"):  # slow decay, so that a state lasts
            weight.uniform_(-3, 0.5)
        elif name.endswith("dt_bias"):
            weight.normal_(-2, 0.5)
        elif name.endswith("position_bias"):
            weight.normal_(std=0.5)
        elif weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:  # gains and biases
            weight.add_(0.1 * torch.randn_like(weight))
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # deepseek_v4's routing by token is zero unless loaded
            scores = torch.rand(len(table), model.config.n_routed_experts)
            table.copy_(scores.topk(table.shape[1]).indices)
    return model.to(DEVICE).eval()


def patched(stock):
    model = copy.deepcopy(stock)
    mixkern.patch(model)
    return model


def on_mixkern(report, *operations):
    """The names of the layers in a report that run one of these operations."""
    return [x.name for x in report.replaced if any(name in x.operation for name in operations)]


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


def packed(lengths=(17, 1, 2, 13), marks=("position_ids",)):
    """One row of documents, as DataCollatorWithFlattening gives it, and the same ones padded."""
    ids, mask = batch("right", lengths)
    real, offsets = mask.bool(), torch.tensor([0, *itertools.accumulate(lengths)]).to(ids).int()
    every = dict(
        position_ids=positions(mask)[real][None],
        seq_idx=real.nonzero()[None, :, 0].int(),
        cu_seq_lens_q=offsets,
        cu_seq_lens_k=offsets,
    )
    return dict(input_ids=ids[real][None], **{mark: every[mark] for mark in marks}), ids, mask


@torch.no_grad()
def check_packing(model, stock, marks=("position_ids",), **options):
    inputs, ids, mask = packed(marks=marks)
    assert_close(model(**inputs, **options).logits[0], alone(stock, ids, mask))


def check_gradients(model, stock, side):
    """`side` is that of the padding, or "packed"."""
    if side == "packed":
        inputs, ids, mask = packed()
        out = model(**inputs).logits[0]
    else:
        ids, mask = batch(side)
        out = logits(model, ids, mask, use_cache=False)
    compare_gradients(model, out, stock, alone(stock, ids, mask))


def compare_gradients(model, out, stock, expected):
    seed = torch.randn_like(expected)
    out.backward(seed)
    expected.backward(seed)
    largest = max(p.grad.norm() for p in stock.parameters() if p.grad is not None)
    sums = {("hc.scale", "hc_scale"): [], ("A_log",): []}
    for name, ours in model.named_parameters():
        theirs = stock.get_parameter(name)
        # A key's bias cancels in the softmax, so its gradient is rounding noise.
        if theirs.grad is None or theirs.grad.norm() <= 1e-5 * largest:
            continue
        if kind := next(filter(name.endswith, sums), None):
            sums[kind].append(torch.stack([ours.grad, theirs.grad]).flatten(1))
        else:
            assert_close(ours.grad, theirs.grad, name)
    # Each is a sum over all tokens, and one that nearly cancels has no stable relative error.
    for kind, pairs in sums.items():
        if pairs:
            assert_close(*torch.cat(pairs, 1), f"every layer's {kind[0]}")
