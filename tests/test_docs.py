"""Every Python sample in the docs runs, after those above it on its page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def samples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


MODELS, CHECKPOINTS = ROOT / "docs/models.md", ROOT / "docs/checkpoints.md"
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if samples(p) and p not in (MODELS, CHECKPOINTS)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(samples(page), {})


def test_the_models_sample_runs_on_a_small_checkpoint_of_that_name(monkeypatch, tmp_path, capsys):
    from tests.hf import tiny

    monkeypatch.chdir(tmp_path)
    tiny.build("llama").save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    exec(samples(MODELS), {})
    assert "LlamaAttention -> mixkern.attention" in capsys.readouterr().out
