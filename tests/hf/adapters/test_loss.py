"""`patch(model, fused_loss=True)` against the stock model's loss and gradients."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mixkern
from mixkern._core.accuracy import relative_error
from mixkern.hf.adapters import loss as adapter
from mixkern.hf.architectures import ARCHITECTURES
from tests.hf import survey, tiny
from tests.support import DEVICE

HEADS = {
    "llama": dict(tie_word_embeddings=True),
    "gemma2": dict(final_logit_softcapping=1.5),
    "cohere": dict(logit_scale=0.4),
    "granite": dict(logits_scaling=3.0),
    "phi": {},  # its head has a bias
    "gpt_oss": dict(output_router_logits=True, router_aux_loss_coef=0.5),
}


def build(name="llama", **settings):
    return tiny.build(name, **HEADS.get(name, {}) | settings).train()


def fused(stock):
    model = copy.deepcopy(stock)
    report = mixkern.patch(model, fused_loss=True)
    assert "linear_cross_entropy" in [x.operation for x in report.replaced], report
    return model


def inputs(length=13):
    ids = torch.randint(3, tiny.VOCAB, (2, length), device=DEVICE)
    labels = ids.clone()
    labels[0, :4] = -100
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def compare(model, stock, given=None, theirs=None, *, logits=False):
    given, outs = given or inputs(), []
    for one, arguments in (model, given), (stock, theirs or given):
        torch.manual_seed(1)
        one.zero_grad()
        outs.append(one(**arguments))
        (0.7 * outs[-1].loss).backward()
    assert (outs[0].logits is not None) == logits
    tiny.assert_close(outs[0].loss, outs[1].loss, "loss")
    pairs = zip(model.parameters(), stock.named_parameters(), strict=True)
    trained = [(name, x.grad, y.grad) for x, (name, y) in pairs if y.grad is not None]
    largest = max(expected.norm() for _, _, expected in trained)
    for name, grad, expected in trained:
        if expected.norm() > 1e-5 * largest:
            tiny.assert_close(grad, expected, name)
    return outs


def with_peft(model, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("name", HEADS)
def test_each_kind_of_head(name):
    stock = build(name)
    ours, theirs = compare(fused(stock), stock)
    assert type(ours) is type(theirs) and set(ours) == set(theirs) - {"logits"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ARCHITECTURES))
def test_every_architecture(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    config = tiny.config(name) if name in tiny.MODELS else survey.small_config(name)
    if name not in tiny.MODELS and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        pytest.skip("its head is its wrapper's, whose loss test_wrappers.py checks")
    settings = dict(final_logit_softcapping=1.5, logit_scale=0.4, lm_head_multiplier=0.6)
    for key, value in (settings | {"output_router_logits": True}).items():
        if hasattr(config, key):
            setattr(config, key, value)
    stock = tiny.from_config(config)
    stock.training = True  # the decoder's dropout stays off
    if name == "ergo":
        model = copy.deepcopy(stock)
        assert "not a plain linear layer" in str(mixkern.patch(model, fused_loss=True))
        compare(model, stock, logits=True)
    else:
        compare(fused(stock), stock)


def test_no_tensor_has_the_shape_of_the_logits():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            seen.update(x.shape[-1] for x in tree_leaves(out) if getattr(x, "ndim", 0) > 1)
            return out

    model, given, seen = fused(build(vocab_size=101)), inputs(), set()
    with Shapes():
        model(**given).loss.backward()
    assert 64 in seen and 101 not in seen


@pytest.mark.parametrize("items", [37, torch.tensor(37)], ids=["int", "tensor"])
def test_the_loss_functions_keywords(items):
    stock, given = build(), inputs()
    shifted = given["input_ids"].flip(1).contiguous()
    more = dict(num_items_in_batch=items, shift_labels=shifted, ignore_index=int(shifted[0, 0]))
    compare(fused(stock), stock, given | more)


def test_packed_documents():
    stock, (given, ids, mask) = build(), tiny.packed()
    given["labels"] = given["input_ids"].masked_fill(given["position_ids"] == 0, -100)
    padded = dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
    compare(fused(stock), stock, given, padded)


def test_every_other_pass_returns_logits():
    stock, given = build(), inputs()
    model = fused(stock)
    tiny.assert_close(model(given["input_ids"]).logits, stock(given["input_ids"]).logits)
    compare(tiny.patched(stock), stock, logits=True)
    compare(model.eval(), stock.eval(), logits=True)
    tiny.check_generation(model.train(), stock)


def test_positional_labels_and_a_tuple():
    stock, given = build(), inputs()
    arguments = given["input_ids"], None, None, None, None, given["labels"], False
    loss, logits = fused(stock)(*arguments, return_dict=False)
    assert logits is None
    tiny.assert_close(loss, stock(*arguments).loss)


def test_copies_stay_fused_until_they_are_unpatched_or_patched_again():
    stock = build()
    model = fused(stock)
    first, second = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for one in first, second:
        compare(one, stock)
    mixkern.unpatch(first)
    mixkern.patch(second)
    assert type(first) is type(stock)
    for one in first, second:
        compare(one, stock, logits=True)


def test_a_resized_vocabulary():
    stock = build(tie_word_embeddings=False)
    model = fused(stock)
    for one in model, stock:
        torch.manual_seed(3)
        one.resize_token_embeddings(101, mean_resizing=False)
    compare(model, stock)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("patched_first", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules=["q_proj", "lm_head"], lora_dropout=0.0, lora_alpha=5),
        dict(target_modules=["lm_head"], lora_dropout=0.3),
        dict(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    ],
    ids=["lora", "dropout", "modules_to_save"],
)
def test_peft_on_the_head(settings, patched_first):
    base = build("gemma2", tie_word_embeddings=False)
    model = with_peft(fused(base), **settings) if patched_first else None
    stock = with_peft(base, **settings)
    model = model or fused(stock)
    for one in model, stock:
        for name, weight in one.named_parameters():
            if "modules_to_save" in name:
                weight.data *= 1.5
    compare(model, stock)
    given = inputs()
    with model.disable_adapter(), stock.disable_adapter():
        tiny.assert_close(model(**given).loss, stock(**given).loss)
    for one in model, stock:
        one.merge_adapter()
    tiny.assert_close(model(**given).loss, stock(**given).loss)


def test_a_hook_on_the_heads_input_runs():
    stock = build()
    stock.lm_head.register_forward_pre_hook(lambda _, args: (args[0] * 1.5,))
    compare(fused(stock), stock)


def test_an_offloaded_head():
    accelerate = pytest.importorskip("accelerate")
    stock, given = build(tie_word_embeddings=False), inputs()
    model = fused(stock)
    accelerate.cpu_offload(model.lm_head, torch.device(DEVICE))
    out = model(**given)
    assert out.logits is None and model.lm_head.weight.is_meta
    tiny.assert_close(out.loss, stock(**given).loss)


def _hooked(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.square())


def _deeper(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.ReLU())


def _own_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


@pytest.mark.parametrize(
    "change, reason",
    [(_hooked, "a hook or a wrapper"), (_deeper, "a Sequential"), (_own_loss, "loss_function")],
)
def test_a_head_that_computes_something_else_keeps_its_logits(change, reason):
    stock = build(tie_word_embeddings=False)
    later = fused(stock)
    for one in stock, later:
        change(one)
    with pytest.warns(UserWarning, match=f"despite fused_loss: .*{reason}"):
        compare(later, stock, logits=True)
    model = copy.deepcopy(stock)
    assert reason in str(mixkern.patch(model, fused_loss=True))
    compare(model, stock, logits=True)


def test_dora_keeps_its_logits():
    stock = with_peft(build(tie_word_embeddings=False), target_modules=["lm_head"], use_dora=True)
    model = copy.deepcopy(stock)
    assert "not plain LoRA" in str(mixkern.patch(model, fused_loss=True))
    compare(model, stock, logits=True)


def test_a_lora_b_that_computes_something_else_keeps_its_logits():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    stock = with_peft(build(tie_word_embeddings=False), target_modules=["lm_head"])
    stock.get_output_embeddings().lora_B["default"].__class__ = Doubling
    model = copy.deepcopy(stock)
    mixkern.patch(model, fused_loss=True)
    compare(model, stock, logits=True)


def test_a_forward_that_reads_the_logits_keeps_them():
    stock = build("bamba", z_loss_coefficient=0.1, mamba_n_groups=1)
    model = copy.deepcopy(stock)
    assert "logsumexp" in str(mixkern.patch(model, fused_loss=True))
    compare(model, stock, logits=True)


def test_the_report_names_a_subclasses_forward_and_a_missing_head():
    class Own(transformers.LlamaForCausalLM):
        def forward(self, **kwargs):
            return super().forward(**kwargs)

    assert "forward of its own" in str(mixkern.patch(Own(tiny.config("llama")), fused_loss=True))
    assert "no language-model head" in str(mixkern.patch(build().model, fused_loss=True))


def test_checkpointing():
    stock = build()
    model = fused(stock)
    model.gradient_checkpointing_enable()
    compare(model, stock)


def test_autocast():
    stock, given = build("gemma2", tie_word_embeddings=False), inputs()
    models = stock, fused(stock), copy.deepcopy(stock)
    for one in models:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=one is not stock):
            loss = one(**given).loss
        assert loss.dtype == torch.float32
        loss.backward()
    ours, theirs = (
        relative_error(x.lm_head.weight.grad, stock.lm_head.weight.grad) for x in models[1:]
    )
    assert ours <= 2 * theirs


@pytest.mark.compiles
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_compiled_graph(lora):
    stock = build("gemma2", num_hidden_layers=1, tie_word_embeddings=False)
    stock = with_peft(stock, target_modules=["lm_head"]) if lora else stock
    compare(torch.compile(fused(stock), fullgraph=True, backend="aot_eager"), stock)


@pytest.mark.parametrize("ignored, computed", [(0, 600), (250, 256), (300, 0)])
def test_on_a_gpu_ignored_tokens_stay_out_of_the_products(ignored, computed, monkeypatch):
    start = adapter._Targets.__init__

    def as_on_a_gpu(self, labels, ignore_index, items):
        start(self, labels, ignore_index, items)
        self._sent = (labels != ignore_index).sum(), mock.Mock()

    if DEVICE == "cpu":
        monkeypatch.setattr(adapter._Targets, "__init__", as_on_a_gpu)
    stock = build(num_hidden_layers=1, tie_word_embeddings=False)
    stock = with_peft(stock, target_modules=["lm_head", "q_proj"])
    given = inputs(300) | {"num_items_in_batch": 50}
    given["labels"][:, :ignored] = -100
    with mock.patch.object(
        adapter, "linear_cross_entropy", wraps=mixkern.linear_cross_entropy
    ) as op:
        compare(fused(stock), stock, given)
    assert len(op.call_args.args[0]) == computed


def test_trainer_with_gradient_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    stock, curves = build(), []
    rows = torch.randint(3, tiny.VOCAB, (8, 12))
    data = [
        dict(input_ids=x, labels=x.masked_fill(torch.arange(12) < i, -100))
        for i, x in enumerate(rows)
    ]
    settings = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3)
    settings |= dict(optim="sgd", learning_rate=0.1, logging_steps=1, save_strategy="no")
    for model in fused(stock), stock:
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        steps = trainer.state.log_history[:-1]
        curves.append([x[key] for x in steps for key in ("loss", "grad_norm")])
        assert trainer.predict(data).predictions.shape == (8, 12, tiny.VOCAB)
    assert len(curves[0]) == 6 and curves[0] == pytest.approx(curves[1], rel=1e-3)
