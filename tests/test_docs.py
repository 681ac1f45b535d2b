"""Every Python sample in the docs runs, after those above it on its page."""

import re
from pathlib import Path

import pytest

from tests.support import DEVICE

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


def test_the_models_samples_run_on_small_checkpoints_of_those_names(monkeypatch, tmp_path, capsys):
    from tests.hf import tiny
    from tests.hf.checkpoints import written

    monkeypatch.chdir(tmp_path)
    tiny.build("llama").save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    written.write("gpt_oss", Path("openai/gpt-oss-20b"))
    names = {}
    exec(samples(MODELS).replace('"cuda"', repr(DEVICE)), names)
    assert "LlamaAttention -> mixkern.attention" in capsys.readouterr().out
    assert names["model"].config.model_type == "gpt_oss"
