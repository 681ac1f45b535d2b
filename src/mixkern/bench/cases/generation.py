"""Generation by published models: a step of `generate`, and `generate_batch` on many requests."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import mixkern
from mixkern.bench import packed_models, published
from mixkern.bench.case import Call, Case, Error, Peer, Setup, Work, plain_copy
from mixkern.bench.checking import spread, typical_error
from mixkern.bench.measure import fastest
from mixkern.bench.replies import LONGEST, Oracle, greedy_errors, top_p_errors

CALLS = 2  # of each length; the fastest counts
SHORTEST = 32  # of the many requests' prompts


def models(
    name: str, layers: int, setup: Setup, mxfp4: bool = False, packed: str | None = None
) -> tuple[Any, Any]:
    """The stock model, and a patched one with the same weights.

    With `packed`, a format, both hold only that: the first expands each matrix for each use.
    """
    from transformers import GenerationConfig

    build = partial(packed_models.build, format=packed) if packed else published.build
    stock = build(name, layers, setup, training=False)
    # The end is looked for in every step, as in real use, but no token is the end.
    end = stock.config.vocab_size
    stock.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=0, use_cache=True)
    patched = published.sharing_weights(stock)
    if mxfp4:
        packed_models.pack_experts(patched, stock)
    if packed:
        packed_models.expand_at_each_use(stock)
    mixkern.patch(patched)
    return stock, patched


def step(
    setup: Setup,
    layers: int,
    B: int,
    T: int,
    new: int,
    *,
    name: str,
    mxfp4: bool = False,
    packed: str | None = None,
    top_p: float | None = None,
) -> Work:
    stock, patched = models(name, layers, setup, mxfp4, packed)
    ids = torch.randint(stock.config.vocab_size, (B, T), device=setup.device)
    oracle, greedy = Oracle(stock, patched), partial(_reply, ids=ids, max_new_tokens=1 + new)
    reply = partial(greedy, do_sample=True, top_p=top_p, top_k=0) if top_p else greedy

    def timed(call: Any) -> float:
        whole, first = (
            fastest(partial(call, max_new_tokens=n), setup, CALLS) for n in (1 + new, 1)
        )
        return max(whole - first, 0.0) / new

    def check(call: Any) -> list[Error]:
        """The tokens of the call as it is timed, and the logits of another that returns them."""
        row = call()[0]
        expected, bound = oracle.logits(row, 1 + new)
        judge = partial(top_p_errors, top_p=top_p) if top_p else greedy_errors
        errors = judge(row[T:], expected, bound)
        out = call(output_logits=True, return_dict_in_generate=True)
        if not torch.equal(out.sequences[-1], row):
            expected, bound = oracle.logits(out.sequences[-1], 1 + new)
        error = typical_error(torch.stack(out.logits)[:, -1], expected)
        return [*errors, Error("logits", error, bound)]

    # Stock would form all of a long prompt's attention weights at once.
    pieces = {"prefill_chunk_size": 1024} if T > LONGEST else {}
    peers = [] if packed else [Peer("transformers", partial(reply, stock, **pieces))]
    if setup.gpu and not packed:  # where a static cache makes `generate` compile its step
        static = {"cache_implementation": "static", "max_cache_len": T + new + 1} | pieces
        compiled = partial(reply, published.sharing_weights(stock), **static)
        peers.append(Peer("transformers, compiled", compiled))
    read = _bytes_read(patched)
    baseline = Peer(
        "copy of the weights read", lambda: fastest(plain_copy(setup, read).call, setup, 5)
    )
    return Work(
        call=partial(reply, patched),
        check=check,
        bytes=read,
        tokens=B,
        peers=peers,
        baseline=Peer("greedy", partial(timed, partial(greedy, patched))) if top_p else baseline,
        timed=lambda call: partial(timed, call),
        own_clock=True,
    )


def _reply(model: Any, ids: Tensor, **options: Any) -> Any:
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def _bytes_read(model: Any) -> int:
    """Of the weights, by one token: not the embeddings, and only its share of the experts."""
    total = 0
    for path, module in model.named_modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        size = sum(x.nbytes for x in own) * (module is not model.get_input_embeddings())
        if path.endswith(".experts"):
            size = size * model.config.num_experts_per_tok // module.num_experts
        total += size
    return total


def requests(setup: Setup, layers: int, N: int, T: int, new: int, *, name: str) -> Work:
    stock, patched = models(name, layers, setup)
    lengths = torch.randint(SHORTEST, T + 1, (N,)).tolist()
    prompts = [torch.randint(stock.config.vocab_size, (n,)).tolist() for n in lengths]
    oracle = Oracle(stock, patched)
    # On the CPU, the engine would fill most of the memory.
    room = {"num_blocks": 4 * N, "max_batch_tokens": 128} if setup.reduced else {}

    def batched(model: Any, flash: bool = False, **settings: Any) -> list[list[int]]:
        from transformers import ContinuousBatchingConfig

        if flash:
            importlib.import_module("flash_attn")
        config = ContinuousBatchingConfig(**settings | room)
        config.auto_switch_to_flash = flash
        results = model.generate_batch(prompts, None, config, max_new_tokens=new).values()
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])
        return [result.generated_tokens for result in results]

    def check(call: Call) -> list[Error]:
        replies, found = call(), []
        complete = sum(len(reply) == new for reply in replies)
        for i in spread(N, 4) if complete == N else ():
            row = torch.tensor(prompts[i] + replies[i], device=setup.device)
            found += greedy_errors(row[-new:], *oracle.logits(row, new))
        worst = max(found, key=lambda x: x.value / x.bound, default=Error("tokens", torch.inf, 0))
        return [worst, Error("unfinished requests", N - complete, 0)]

    # Stock's SDPA scores all of a step's queries against all of its keys, so small steps pay.
    small: dict[str, Any] = {"max_requests_per_batch": 64, "max_batch_tokens": 2048}
    peers = [
        Peer("transformers", partial(batched, stock)),
        Peer("transformers, 64 at a time", partial(batched, stock, **small)),
        Peer("generate, on padded batches", partial(_padded, stock, prompts, new)),
    ]
    if setup.gpu:
        peers.append(Peer("transformers, FlashAttention", partial(batched, stock, flash=True)))
    return Work(
        call=partial(batched, patched),
        check=check,
        tokens=N * new,
        peers=peers,
        timed=lambda call: partial(fastest, call, setup, 1),
        own_clock=True,
    )


def _padded(model: Any, prompts: list[list[int]], new: int) -> list[list[int]]:
    """Without the engine: four batches, each of prompts of like length."""
    replies: dict[int, list[int]] = {}
    for batch in torch.tensor([len(prompt) for prompt in prompts]).argsort().chunk(4):
        rows = [torch.tensor(prompts[i]) for i in batch]
        ids = pad_sequence(rows, True, -1, "left").to(model.device)
        out = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=new)
        replies |= dict(zip(batch.tolist(), out[:, -new:].tolist(), strict=True))
    return [replies[i] for i in range(len(prompts))]


_STEP = "each further token of a reply"
_ROWS: list[tuple[str, str, int, int, int, str, dict[str, Any]]] = [
    ("qwen3-0.6b", "", 28, 1, 1024, "", {}),
    ("qwen3-8b", "", 36, 1, 1024, "", {}),
    ("qwen3-8b", "-b32", 36, 32, 1024, "", {}),
    ("qwen3-8b", "-top-p", 36, 1, 1024, ", sampled with top-p 0.9", {"top_p": 0.9}),
    ("qwen3-8b", "-fp8", 36, 1, 1024, "; the layers in block FP8", {"packed": "block_fp8"}),
    ("qwen3-8b", "-nvfp4", 36, 1, 1024, "; the layers in NVFP4", {"packed": "nvfp4"}),
    ("qwen3.5-9b", "", 32, 1, 1024, "", {}),
    ("gpt-oss-20b", "", 24, 1, 1024, "", {}),
    (
        "gpt-oss-20b",
        "-mxfp4",
        24,
        1,
        1024,
        "; MXFP4 experts, expanded for the peers",
        {"mxfp4": True},
    ),
    ("gpt-oss-120b", "-mxfp4", 36, 1, 1024, "; MXFP4 experts", {"packed": "mxfp4"}),
    ("mamba2-2.7b", "", 64, 1, 1024, "", {}),
    ("deepseek-v4", "-32k", 4, 1, 32768, "; 32 experts", {}),
]

CASES = [
    *(
        Case(
            f"generate-{name}{suffix}",
            partial(step, name=name, **options),
            {"layers": layers, "B": B, "T": T, "new": 128},
            _STEP + about,
            small={"layers": 4 if layers == 4 else 2, "B": min(B, 3), "T": 40, "new": 8},
        )
        for name, suffix, layers, B, T, about, options in _ROWS
    ),
    Case(
        "generate-batch-qwen3-8b",
        partial(requests, name="qwen3-8b"),
        {"layers": 36, "N": 256, "T": 1024, "new": 128},
        f"all of generate_batch, its start included, on prompts of {SHORTEST} to T tokens",
        small={"layers": 2, "N": 6, "T": 64, "new": 6},
    ),
]
