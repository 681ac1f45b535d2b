"""The docs' samples run, their links lead somewhere, and the generated pages are current."""

import logging
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from mixkern._core import backends
from tests.support import DEVICE

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SMALL_MODEL, PACKED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/gpt-oss-20b"


def samples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def write_stand_ins(code):
    """Tiny checkpoints, in folders with the names of those that the code would download."""
    if SMALL_MODEL in code:
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        from tests.hf import tiny

        words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(tiny.VOCAB)}, "w3"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="w0", chat_template="{{ messages[0].content }}"
        ).save_pretrained(SMALL_MODEL)
        tiny.build("llama").save_pretrained(SMALL_MODEL)
    if PACKED_MODEL in code:
        from tests.hf.checkpoints import written

        written.write("gpt_oss", Path(PACKED_MODEL))


@pytest.fixture
def run(monkeypatch, tmp_path, caplog):
    """Runs a page's samples in order, and returns their variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backends, "_warned", set())  # a process warns of each fallback only once
    # On a GPU, transformers' own loading would fetch kernels from the hub.
    monkeypatch.setattr("transformers.PreTrainedModel.set_use_kernels", lambda *_, **__: None)
    caplog.set_level(logging.NOTSET, "mixkern")  # to have it put back after a sample sets it

    def run(page):
        code, names = samples(page), {}
        if "from peft " in code:
            pytest.importorskip("peft")
        if "generate_batch(" in code:
            pytest.importorskip("transformers", "5.27")
        write_stand_ins(code)
        with mock.patch.dict(os.environ):  # Trainer may leave its settings there
            exec(code, names)
        return names

    return run


@pytest.mark.filterwarnings("error:.*uses the slower torch backend")
@pytest.mark.parametrize("page", [x for x in PAGES if samples(x)], ids=lambda page: page.name)
def test_the_samples_run_and_on_a_gpu_use_the_kernels(page, run):
    # A call on the CPU would miss the kernels with no warning.
    devices = {x.device.type for x in run(page).values() if isinstance(x, torch.Tensor)}
    assert devices <= {DEVICE}


def test_the_sparse_sample_is_as_its_page_describes(run):
    names = run(ROOT / "docs/sparse.md")
    assert names["hidden"].shape == (256, 512)
    assert names["chosen"][20].tolist() == [0, 1, 2, 3, 4] + [-1] * 27
    assert names["recent"][100].tolist() == [[85, 101]]


def test_the_report_is_as_its_page_shows(run, capsys):
    page = ROOT / "docs/models.md"
    run(page)
    shown = "\n".join(re.findall(r"^# (.*)", samples(page), re.MULTILINE))
    with_three_layers = shown.replace("30 x", "3 x").replace("61 x", "7 x")
    assert with_three_layers in capsys.readouterr().out


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run `python docs/generate.py`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
