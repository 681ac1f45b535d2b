"""TRL's trainers on a patched model, against the stock one on the same documents unpacked."""

import copy
import os
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast

import mixkern
from mixkern._core.accuracy import relative_error
from tests.hf import tiny, tiny_wrappers
from tests.support import DEVICE

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

SETTINGS = dict(
    max_steps=2,
    learning_rate=0.05,
    optim="sgd",
    lr_scheduler_type="constant",
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    bf16=False,
    use_cpu=DEVICE == "cpu",
)
pytestmark = pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "granitemoehybrid",
        "deepseek_v32",
        *[pytest.param(x, marks=pytest.mark.slow) for x in ("qwen3_5", "gemma3")],
    ],
)


@pytest.fixture(autouse=True)
def _leave_the_process_as_it_is(monkeypatch):
    # On a GPU, stock loading would fetch kernels from the hub.
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda *_, **__: None)
    # `torch_compile=True` would turn on TF32, and compile every later trainer's model.
    with mock.patch.dict(os.environ), mock.patch("transformers.training_args.enable_tf32"):
        yield


@pytest.fixture
def tokenizer():
    words = ["<pad>", "<bos>", "<eos>", *(f"w{i}" for i in range(3, tiny.VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")


@pytest.fixture
def stock(name, tmp_path):
    """From a folder, since TRL loads its reference model from where the model came."""
    if name in tiny_wrappers.KINDS:
        model = tiny_wrappers.build(name)
        model.config.image_token_id = tiny.VOCAB  # the tests' image token ends a text here
    else:
        model = tiny.build(name, router_aux_loss_coef=0.0)
    model.save_pretrained(tmp_path / "model")
    options = dict(attn_implementation="eager", experts_implementation="eager")
    return type(model).from_pretrained(tmp_path / "model", **options).to(DEVICE)


def text(words):
    return "".join(f" w{i}" for i in torch.randint(3, tiny.VOCAB, (words,)).tolist())


def compare(stock, train, **ours):
    """`train(model, **settings)` makes a trainer. Losses and the weights' changes have to agree."""
    before = torch.nn.utils.parameters_to_vector(stock.parameters()).detach()
    model, results = copy.deepcopy(stock), []
    mixkern.patch(model)
    for one, settings in (stock, {}), (model, ours):
        trainer = train(one, **settings)
        torch.backends.cuda.matmul.allow_tf32 = False  # accelerate turns it on to compile
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        change = torch.nn.utils.parameters_to_vector(one.parameters()).detach() - before
        results.append((losses, change))
    (expected_losses, expected_change), (losses, change) = results
    assert len(losses) == 2 and losses == pytest.approx(expected_losses, rel=1e-3, abs=1e-5)
    assert expected_change.any() and relative_error(change, expected_change) < 1e-3


@pytest.mark.parametrize(
    "packing",
    [
        pytest.param(dict(packing=True), id="packing"),
        pytest.param(dict(padding_free=True, max_length=None), id="padding-free"),
        pytest.param(
            dict(packing=True, torch_compile=True, torch_compile_backend="aot_eager"),
            id="compiled",
            marks=[pytest.mark.slow, pytest.mark.compiles],
        ),
    ],
)
def test_sft(stock, tokenizer, packing, tmp_path):
    data = datasets.Dataset.from_dict({"text": [text(n) for n in (23, 2, 9, 30, 14, 5)]})

    def train(model, **settings):
        settings = SETTINGS | dict(per_device_train_batch_size=6, max_length=48) | settings
        config = trl.SFTConfig(tmp_path, **settings)
        return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)

    compare(stock, train, **packing)


@pytest.mark.slow
def test_lora_with_accumulation_is_saved_and_loaded(stock, tokenizer, tmp_path):
    data = datasets.Dataset.from_dict({"text": [text(n) for n in (23, 2, 9, 30, 14, 5)]})
    sizes = dict(per_device_train_batch_size=3, gradient_accumulation_steps=2, max_length=None)
    ids, changes = tiny.batch(lengths=(9,))[0], []
    base = stock(ids).logits
    for model in stock, mixkern.from_pretrained(tmp_path / "model"):
        torch.manual_seed(0)
        config = trl.SFTConfig(tmp_path, padding_free=model is not stock, **sizes, **SETTINGS)
        lora = LoraConfig(target_modules=["o_proj"], lora_alpha=32, task_type="CAUSAL_LM")
        options = dict(train_dataset=data, processing_class=tokenizer, peft_config=lora)
        (trainer := trl.SFTTrainer(model, config, **options)).train()
        trainer.save_model(tmp_path / "adapter")
        changes.append(mixkern.from_pretrained(tmp_path / "adapter").to(DEVICE)(ids).logits - base)
    assert changes[0].any() and relative_error(*changes) < 1e-3


def test_dpo(stock, tokenizer, tmp_path):
    sizes = dict(prompt=(14, 3), chosen=(9, 12), rejected=(2, 17))
    data = datasets.Dataset.from_dict({key: list(map(text, n)) for key, n in sizes.items()})

    def train(model):
        config = trl.DPOConfig(tmp_path, per_device_train_batch_size=2, **SETTINGS)
        return trl.DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)

    compare(stock, train)


def test_grpo(stock, tokenizer, tmp_path):
    data = datasets.Dataset.from_dict({"prompt": [text(14), text(5)]})

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def train(model):
        options = dict(num_generations=2, max_completion_length=5, beta=0.1)
        config = trl.GRPOConfig(tmp_path, per_device_train_batch_size=4, **options, **SETTINGS)
        return trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer)

    compare(stock, train)
