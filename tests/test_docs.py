import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["docs/ssd.md", "docs/paged.md", "docs/quant.md"])
def test_the_samples_run_in_order(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert samples
    exec("\n".join(samples), {})
