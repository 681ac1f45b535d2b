"""`mixkern generate`: the reply, or one line that names what is wrong."""

import json
import re
import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast, dynamic_module_utils
from typer.testing import CliRunner

from mixkern.cli import app
from mixkern.hf import generate
from tests.hf import tiny, tiny_wrappers

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
PROMPT = "w5 w9 w40"


def write(folder, name="llama", build=tiny.build, **settings):
    """Save a model with a tokenizer, and return a function for the stock model's reply."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(tiny.VOCAB + 1)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer, stock = PreTrainedTokenizerFast(tokenizer_object=words), build(name, **settings)
    tokenizer.save_pretrained(folder)
    stock.save_pretrained(folder)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids.to(stock.device)
    return lambda length, **options: tokenizer.decode(
        stock.generate(ids, max_new_tokens=length, **options)[0, 3:]
    )


def run(folder, prompt=PROMPT, length=6, options=""):
    arguments = [str(folder), prompt, f"--max-new-tokens={length}", *options.split()]
    return CliRunner().invoke(app, ["generate", *arguments])


def check_error(result, words):
    assert result.exit_code == 2, result.exception
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Error: ") and words in last, result.stderr


def test_streams_the_greedy_reply_and_prints_the_speed(tmp_path):
    # Rotary positions go on past the length that the model was trained on.
    reply = write(tmp_path, "bamba", max_position_embeddings=4)
    result = run(tmp_path)
    assert result.exit_code == 0, result.output
    assert result.stdout.strip() == reply(6)
    assert re.search(r"3 prompt tokens.* 5 more at [\d.]+ tokens/s", result.stderr)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_multimodal_model_replies_to_text(name, tmp_path):
    reply = write(tmp_path, name, tiny_wrappers.build)
    assert run(tmp_path).stdout.strip() == reply(6)


def test_a_model_that_needs_an_image_says_so(tmp_path):
    write(tmp_path, "blip-2", tiny_wrappers.build)
    check_error(run(tmp_path), "generates only from an image")


def test_a_template_that_takes_only_parts_gets_the_prompt(tmp_path):
    reply = write(tmp_path)
    template = "{% for part in messages[0]['content'] %}{{ part['text'] }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert run(tmp_path).stdout.strip() == reply(6)


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_a_table_of_positions_ends_the_reply(name, tmp_path):
    reply = write(tmp_path, name, max_position_embeddings=6)
    assert run(tmp_path, length=4).exit_code == 0
    result = run(tmp_path, length=5)
    assert result.stdout.strip() == reply(4)
    check_error(result, "stops after 4 tokens: the model has 6 positions")
    check_error(run(tmp_path, "w5 " * 7), "the prompt has 7 tokens, and the model has 6 positions")


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("model.safetensors", lambda data: data[:-9], "model.safetensors, which may be cut short"),
        ("model.safetensors", lambda _: POINTER, "model.safetensors is a Git LFS pointer"),
        ("tokenizer.json", lambda data: data[:-9], "cannot read the tokenizer"),
        ("tokenizer.json", lambda _: POINTER, "tokenizer.json is a Git LFS pointer"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
    ],
)
def test_a_damaged_file(name, change, words, tmp_path):
    write(tmp_path)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    check_error(run(tmp_path), words)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_folder_that_lacks_a_part(name, tmp_path):
    write(tmp_path, name)
    for pattern, words in [("model.*", "safetensors"), ("token*", "tokenizer"), ("*", "config")]:
        for file in tmp_path.glob(pattern):
            file.unlink()
        check_error(run(tmp_path), words)
    check_error(run(tmp_path / "absent"), "there is no folder")


def test_a_tokenizer_from_elsewhere(tmp_path, monkeypatch):
    reply = write(tmp_path, "mamba2", vocab_size=50288)
    (other := tmp_path / "EleutherAI/gpt-neox-20b").mkdir(parents=True)
    for file in tmp_path.glob("tokenizer*"):
        file.rename(other / file.name)
    assert run(tmp_path, options=f"--tokenizer {other}").stdout.strip() == reply(6).strip()
    check_error(run(tmp_path, options=f"--tokenizer {other.parent}"), "--tokenizer names another")
    monkeypatch.chdir(tmp_path)  # the published models' is found by name, here as a folder
    assert run(tmp_path).exit_code == 0


def test_a_tokenizer_with_its_own_code_runs_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    reply = write(tmp_path)
    (tmp_path / "tokenizer.json").rename(tmp_path / "tiktoken.model")
    (tmp_path / "own.py").write_text(
        "from transformers import TokenizersBackend\n"
        "class Own(TokenizersBackend):\n"
        "    @classmethod\n"
        "    def from_pretrained(cls, name, **_):\n"
        "        return TokenizersBackend(tokenizer_file=f'{name}/tiktoken.model')\n"
    )
    about = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(about))
    check_error(run(tmp_path), "own code, which --trust-remote-code runs")
    assert run(tmp_path, options="--trust-remote-code").stdout.strip() == reply(6)


def test_a_prompt_that_the_model_cannot_take(tmp_path):
    write(tmp_path)
    check_error(run(tmp_path, ""), "no tokens")
    check_error(run(tmp_path, f"w{tiny.VOCAB}"), f"the tokenizer gives token {tiny.VOCAB}")
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('needs a system turn') }}")
    check_error(run(tmp_path), "needs a system turn")


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ("--temperature 1.5", {"temperature": 1.5}),
        ("--top-k 3", {"top_k": 3}),
        ("--top-p 0.4 --temperature 0.7", {"top_p": 0.4, "temperature": 0.7}),
        ("--min-p 0.5 --repetition-penalty 2", {"min_p": 0.5, "repetition_penalty": 2.0}),
    ],
)
def test_a_seed_repeats_a_sample_with_only_the_filters_asked_for(options, keywords, tmp_path):
    reply = write(tmp_path)
    GenerationConfig(do_sample=True, top_k=2, top_p=0.1, min_p=0.9).save_pretrained(tmp_path)
    first, again, other = (
        run(tmp_path, length=12, options=f"{options} --seed {seed} --device cpu").stdout.strip()
        for seed in (7, 7, 8)
    )
    assert first == again != other
    if tiny.DEVICE == "cpu":  # where the stock model draws the same numbers
        torch.manual_seed(7)
        assert first == reply(12, **{"do_sample": True, "top_k": 0} | keywords)


def test_the_reply_is_greedy_unless_an_option_asks_to_sample(tmp_path):
    reply = write(tmp_path)
    GenerationConfig(do_sample=True, temperature=5.0).save_pretrained(tmp_path)
    for options in "--seed 1", "--temperature 0 --top-k 5", "--temperature 1e-40":
        assert run(tmp_path, options=options).stdout.strip() == reply(6)
    penalised = run(tmp_path, length=30, options="--repetition-penalty 9").stdout.strip()
    assert penalised == reply(30, repetition_penalty=9.0) != reply(30)


def test_the_model_gets_the_device_and_the_dtype(tmp_path, monkeypatch):
    write(tmp_path)
    models, load = [], generate.from_pretrained
    monkeypatch.setattr(
        generate, "from_pretrained", lambda *a, **k: models.append(load(*a, **k)) or models[-1]
    )
    assert "on cpu" in run(tmp_path, options="--device cpu --dtype bfloat16").stderr
    assert (models[0].device.type, models[0].dtype) == ("cpu", torch.bfloat16)
    result = run(tmp_path, options="--dtype int8")
    assert result.exit_code == 2 and "bfloat16" in result.stderr


@pytest.mark.parametrize(
    "option",
    [
        *("--temperature -1", "--temperature nan", "--temperature inf", "--top-k 0", "--top-p 0"),
        *("--top-p 1.1", "--min-p 2", "--repetition-penalty 0", "--seed -1", f"--seed {2**64}"),
        *("--device gpu", "--device cuda:99", "--device meta"),
    ],
)
def test_a_bad_value_is_named_before_anything_is_read(option, tmp_path):
    check_error(run(tmp_path / "absent", options=option), f"{option.split()[0]} is ")
