import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


PAGES = ["README.md", *(f"docs/{name}.md" for name in ("ssd", "paged", "quant"))]


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_run_in_order(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert samples
    exec("\n".join(samples), {})
