"""Every model type that `patch` accepts, against its eager self."""

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mixkern.hf.architectures import ARCHITECTURES
from tests.hf import survey, tiny


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - tiny.MODELS.keys()))
def test_a_decoder(name):
    """The other types have the rest of these tests to themselves."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip("test_wrappers.py has it, inside the model that gives it a head")
    assert not survey.failures(name)
