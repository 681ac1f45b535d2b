from tests.calls import CALLS
from tests.selection import OPS, op_named


def test_every_shared_call_belongs_to_an_operation_and_every_operation_has_one():
    assert {op_named(name) for name in CALLS} == set(OPS)
