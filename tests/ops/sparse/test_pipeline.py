"""The training example and the scaling run."""

import json
import runpy
from pathlib import Path

import pytest

from mixkern.bench import scaling

pytestmark = pytest.mark.op("indexer", "topk", "sparse_attention")
ROOT = Path(__file__).parents[3]


def test_training_raises_the_indexers_recall():
    train = runpy.run_path(str(ROOT / "examples/train_indexer.py"))["train"]
    recalls = [recall for _, recall in train(steps=36)]
    assert recalls[-1] > 2 * recalls[0]


def test_the_scaling_run_writes_its_data_and_chart(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "FULL", scaling.SMALL)
    for name in ("FULL_CONTEXTS", "SMALL_CONTEXTS"):
        monkeypatch.setattr(scaling, name, [1024, 2048])
    scaling.main(tmp_path / "new")
    points = json.loads((tmp_path / "new/scaling.json").read_text())["points"]
    assert [point["context"] for point in points] == [1024, 2048]
    assert f"bar {[p['sparse_ms'] for p in points]}" in (tmp_path / "new/scaling.md").read_text()
