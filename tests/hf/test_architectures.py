"""Every model type that `patch` accepts, against its eager self."""

import re
from pathlib import Path

import pytest
import transformers

from mixkern.hf.architectures import ARCHITECTURES
from tests.hf import survey, tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - tiny.MODELS.keys()))
def test_a_decoder(name):
    """The other types have the rest of these tests to themselves."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    assert not survey.failures(name)


def test_the_docs_list_the_same_ones():
    page = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text()
    rows = re.findall(r"^\| ([a-z][\w, -]+) \|.*\| (5\.\d+)[^|]*\|$", page, re.MULTILINE)
    listed = {name: oldest for names, oldest in rows for name in names.split(", ")}
    assert listed == {name: row.oldest for name, row in ARCHITECTURES.items()}
