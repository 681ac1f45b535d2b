"""Which tests `--op` runs, and in what order the workers get tests."""

from pathlib import Path

import pytest

import mixkern

TESTS = Path(__file__).parent
OPS = sorted(path.parent.name for path in TESTS.parent.glob("src/mixkern/ops/*/__init__.py"))
WITH_OPS = [TESTS / name for name in ("ops", "test_builds.py", "test_pytorch.py")]


def pytest_addoption(parser):
    parser.addoption("--op", action="append", choices=OPS, help="run only this operation's tests")


def pytest_ignore_collect(collection_path, config):
    """With --op, spare the other tests' imports."""
    if config.getoption("op") and TESTS in collection_path.parents:
        others = [TESTS / "ops" / op for op in OPS if op not in config.getoption("op")]
        wanted = any(map(collection_path.is_relative_to, WITH_OPS))
        if not wanted or collection_path in others:
            return True
    return None


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too
def pytest_collection_modifyitems(config, items):
    if asked := config.getoption("op"):
        others = {item for item in items if ops_of(item).isdisjoint(asked)}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    for item in items:
        if {"on_ranks", "on_both"} & set(item.fixturenames):  # or each worker would start ranks
            item.add_marker(pytest.mark.xdist_group("ranks"))
    # The longest tests go first, so that no worker is left with one at the end.
    items.sort(key=lambda item: item.path.name != "test_builds.py")


def ops_of(item):
    """By its folder, else a parameter that names an op or its function, else its mark; else all."""
    if item.path.is_relative_to(TESTS / "ops"):
        folder = item.path.relative_to(TESTS / "ops").parts[0]
        if folder in OPS:
            return {folder}
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = {op_named(value) for value in values if isinstance(value, str)} - {None}
    mark = item.get_closest_marker("op")
    return named or set(mark.args if mark else OPS)


def op_named(text):
    """A name may have a variant after a dash, as in tests/calls.py."""
    name = text.partition("-")[0]
    if name in OPS:
        return name
    function = getattr(mixkern, "Quantizer" if name == "quantize" else name, None)
    return next((op for op in OPS if f".ops.{op}." in getattr(function, "__module__", "")), None)
