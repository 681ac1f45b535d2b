"""Fine-tuning steps of published models.

A case's call gives a context that holds its model, so that a peer can change transformers there.
"""

import contextlib
import copy
import gc
import io
import itertools
import statistics
import tempfile
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mixkern._core.accuracy import error_bound, relative_error
from mixkern.bench import packed_models, published
from mixkern.bench.case import Call, Case, Check, Error, Peer, Setup, Work
from mixkern.bench.measure import fastest
from mixkern.bench.replies import widened

CHECKED_TOKENS = 1024  # enough to reach the kernels of long rows
CHECKED_LAYERS = 3  # of packed models, whose reference runs one expert at a time
FP8_BOUND = 0.5  # a product is 4% off, and this gradient has been through a hundred


def step(setup: Setup, layers: int, B: int, T: int, *, name: str, fp8: bool = False) -> Work:
    stock = published.build(name, layers, setup)
    ids, weights = _tokens(stock, B, T), list(stock.parameters())

    def timed(call: Call) -> float:
        times = []
        with call() as model:
            for _ in range(8):
                # Like an optimizer, this outdates FP8 copies. An even number restores the weights.
                for weight in weights if fp8 else ():
                    weight.detach().neg_()
                times.append(fastest(partial(_gradients, model, ids, weights), setup, 1))
        return statistics.median(times[1:])

    plain = partial(published.on_mixkern, stock)
    return Work(
        call=partial(plain, fp8=fp8),
        check=_check(stock, ids, FP8_BOUND if fp8 else 0.0),
        tokens=B * T,
        peers=[] if fp8 else _peers(stock, setup),
        baseline=Peer("without FP8", partial(timed, plain)) if fp8 else None,
        timed=lambda call: partial(timed, call),
        own_clock=True,
        uncounted=sum(weight.nbytes for weight in weights),
    )


def lora(setup: Setup, layers: int, B: int, T: int, rank: int, *, long: bool = False) -> Work:
    stock = published.with_lora(published.build("qwen3-8b", layers, setup), rank)
    ids = _tokens(stock, B, T)

    def timed(call: Call) -> float:
        with call() as model:
            return statistics.median(_trainer_steps(model, ids, 1 if long else 4, long, setup)[-3:])

    return Work(
        call=partial(published.on_mixkern, stock),
        check=_check(stock, ids, 0.0),
        tokens=B * T,
        peers=[] if long else _peers(stock, setup),
        timed=lambda call: partial(timed, call),
        own_clock=True,
    )


def packed_lora(setup: Setup, layers: int, B: int, T: int, rank: int, *, name: str) -> Work:
    """Its memory is the peak in all: the weights, the adapters, AdamW's state and the step."""
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    base = packed_models.build(name, layers, setup, format="mxfp4")
    base = published.with_lora(base, rank, target_parameters=stacks)
    ids = _tokens(base, B, T)

    def timed(call: Call) -> float:
        with call() as model:
            return statistics.median(_trainer_steps(model, ids, 4, True, setup)[-3:])

    return Work(
        call=partial(published.on_mixkern, base),
        check=_packed_check(base, ids[:1, :CHECKED_TOKENS]),
        tokens=B * T,
        timed=lambda call: partial(timed, call),
        own_clock=True,
        uncounted=-sum(x.nbytes for x in (*base.parameters(), *base.buffers())),
    )


def _packed_check(base: Any, ids: Tensor) -> Check:
    """The first layer's adapters' gradients in the model's first layers, against float32's."""
    first = base.get_base_model().model.layers[0]
    parts = {"v_proj": first.self_attn.v_proj, "down_proj": first.mlp.experts}
    parts["gate_up_proj"] = first.mlp.experts.base_layer
    weights = {
        f"{name}.{factor}": part.get_parameter(f"{factor}.default.weight")
        for name, part in parts.items()
        for factor in ("lora_A", "lora_B")
    }

    def gradients(model: Any, mixed: bool = base.dtype != torch.float32) -> tuple[Tensor, ...]:
        decoder = model.get_base_model().model
        decoder.layers = decoder.layers[:CHECKED_LAYERS]
        with torch.autocast(ids.device.type, base.dtype, enabled=mixed):
            loss = model(input_ids=ids, labels=ids).loss
        return torch.autograd.grad(loss, list(weights.values()))

    stock = packed_models.expand_at_each_use(published.sharing_weights(base))
    expected, least = gradients(widened(stock), False), error_bound(torch.float32, True)
    bounds = [max(2 * x, least) for x in map(relative_error, gradients(stock), expected)]

    def check(call: Call) -> list[Error]:
        gc.collect()  # an earlier Trainer's cycles hold AdamW's state
        with call() as model:
            model.gradient_checkpointing_enable()
            errors = map(relative_error, gradients(model), expected)
        return list(map(Error, (f"gradient of {name}" for name in weights), errors, bounds))

    return check


def _tokens(model: Any, B: int, T: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (B, T), device=model.device)


def _peers(stock: Any, setup: Setup) -> list[Peer]:
    peers = [Peer("transformers", partial(published.as_stock, stock))]
    return [*peers, Peer("Liger", partial(published.on_liger, stock))] if setup.gpu else peers


def _gradients(model: Any, ids: Tensor, weights: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(model(input_ids=ids, labels=ids).loss, weights)


def _check(stock: Any, ids: Tensor, least: float) -> Check:
    """The gradient that has come through every layer, against the stock model's in float32."""
    ids = ids[:1, :CHECKED_TOKENS]
    learning = (x for x, weight in stock.named_parameters() if weight.requires_grad)
    name = next(x for x in learning if "v_proj" in x or "in_proj_qkv" in x)

    def gradient(model: Any) -> Tensor:
        dtype = model.get_input_embeddings().weight.dtype
        mixed = model.get_parameter(name).dtype != dtype  # adapters are float32
        with torch.autocast(ids.device.type, dtype, enabled=mixed):
            loss = model(input_ids=ids, labels=ids).loss
        return torch.autograd.grad(loss, model.get_parameter(name))[0]

    eager = published.sharing_weights(stock)
    eager.set_attn_implementation("eager")
    exact = copy.deepcopy(eager).requires_grad_(False).float()
    exact.set_experts_implementation("eager")
    exact.get_parameter(name).requires_grad_()
    expected = gradient(exact)
    del exact
    bound = max(2 * relative_error(gradient(eager), expected), error_bound(torch.float32, True))

    def check(call: Call) -> list[Error]:
        with call() as model:
            error = relative_error(gradient(model), expected)
        return [Error("the first layer's gradient", error, max(bound, least))]

    return check


def _trainer_steps(
    model: Any, ids: Tensor, steps: int, checkpointing: bool, setup: Setup
) -> list[float]:
    """Milliseconds from the end of one of `Trainer`'s steps to the end of the next."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class OneDevice(TrainingArguments):
        n_gpu = int(setup.gpu)

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            torch.get_device_module(setup.device).synchronize()
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    marks: list[float] = []
    rows = [{"input_ids": row, "labels": row} for row in ids.cpu()] * steps
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = OneDevice(
            folder,
            per_device_train_batch_size=len(ids),
            max_steps=steps,
            learning_rate=0.0,  # the optimizer does all its work, and the peers get the same model
            bf16=setup.gpu,
            use_cpu=not setup.gpu,
            gradient_checkpointing=checkpointing,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
        if not (loss := trainer.train().training_loss) > 0 or loss == torch.inf:
            raise ArithmeticError(f"the loss is {loss}")
    return [(end - start) * 1e3 for start, end in itertools.pairwise(marks)]


_SMALL = {"layers": 2, "T": 128}

CASES = [
    *(
        Case(
            f"train-{name}{'-fp8' * fp8}",
            partial(step, name=name, fp8=fp8),
            {"layers": layers, "B": B, "T": T},
            "forward and backward" + ", in FP8" * fp8,
            small=_SMALL,
        )
        for name, layers, B, T, fp8 in [
            ("qwen3-8b", 8, 2, 4096, False),
            ("qwen3-8b", 8, 2, 4096, True),
            ("qwen3-0.6b", 28, 4, 2048, False),
            ("qwen3-30b-a3b", 8, 2, 4096, False),
            ("qwen3.5-9b", 8, 2, 4096, False),
            ("gpt-oss-20b", 4, 1, 8192, False),
        ]
    ),
    Case(
        "lora-qwen3-8b",
        lora,
        {"layers": 36, "B": 2, "T": 4096, "rank": 16},
        "Trainer's whole step",
        small=_SMALL,
    ),
    Case(
        "lora-qwen3-8b-64k",
        partial(lora, long=True),
        {"layers": 36, "B": 1, "T": 65536, "rank": 16},
        "the same, with checkpointing",
        small=_SMALL | {"T": 512},
    ),
    *(
        Case(
            f"lora-{name}-mxfp4",
            partial(packed_lora, name=name),
            {"layers": layers, "B": 1, "T": 4096, "rank": 8},
            "Trainer's whole step on attention and MXFP4 experts, with checkpointing; all memory",
            small=_SMALL,
        )
        for name, layers in [("gpt-oss-20b", 24), ("gpt-oss-120b", 36)]
    ),
]
