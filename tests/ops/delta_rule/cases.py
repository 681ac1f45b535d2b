"""What the delta rule's tests share. Packing, pools and steps are tested in ../recurrent."""

import pytest

import mixkern
from mixkern._core.accuracy import DELTA_RULE_BOUND_16
from tests.support import BACKENDS, check_against_reference

EVERY_OPTION = {"normalize_qk": True, "scale": 0.3, "return_final_states": True}
every_backend = pytest.mark.parametrize("backend", BACKENDS)
both_gates = pytest.mark.parametrize("channels", [False, True], ids=["gdn", "kda"])


def check(inputs, backend, **options):
    return check_against_reference(
        mixkern.delta_rule, inputs, backend, bound_16=DELTA_RULE_BOUND_16, **options
    )


def stateless(inputs):
    return {name: x for name, x in inputs.items() if name != "initial_states"}
