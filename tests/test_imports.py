"""The layout's rules: who may import whom, and where private APIs may be named."""

import ast
import graphlib
from pathlib import Path

import pytest

import mixkern

SOURCE = Path(mixkern.__file__).parent
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in FILES.items()}
LAYERS = ["_versions", "_core", "_device", "ops"]  # all the rest stands above these


def imports(module):
    """Each module that it imports, at its top or in a function, and the name taken from it."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in FILES else (node.module, alias.name)


OWN = [(m, source, name) for m in FILES for source, name in imports(m) if source in FILES]


def part(module, depth):
    return [*module.split("."), "", ""][depth]


def height(module):
    return LAYERS.index(part(module, 1)) if part(module, 1) in LAYERS else len(LAYERS)


def test_imports_run_downwards():
    assert [(m, source) for m, source, _ in OWN if height(source) > height(m)] == []


@pytest.mark.parametrize("depth", [3, None], ids=["folders", "modules"])
def test_there_are_no_circles(depth):
    order = graphlib.TopologicalSorter()
    for edge in OWN:
        user, used = (".".join(module.split(".")[:depth]) for module in edge[:2])
        if user != used and (depth is None or height(user) < len(LAYERS)):
            order.add(user, used)
    order.prepare()  # raises CycleError, with the circle


def test_the_layers_above_use_only_the_operations_public_names():
    def private(source, name):
        public = source.count(".") == 2 and name in mixkern.__all__
        return part(source, 1) == "_device" or (part(source, 1) == "ops" and not public)

    assert [x for x in OWN if height(x[0]) == len(LAYERS) and private(*x[1:])] == []


def test_only_kernel_code_imports_triton():
    users = {m for m in FILES for source, _ in imports(m) if part(source, 0) == "triton"}
    users.discard("mixkern.bench.measure")  # for its timer
    assert {
        m for m in users if not {"kernels", "_device", "_versions"} & set(m.split("."))
    } == set()


def test_private_names_of_other_packages_stand_in_versions():
    """A name with a leading underscore is either defined in mixkern, or someone else's."""
    nodes = [(m, n) for m in FILES if part(m, 1) != "_versions" for n in ast.walk(TREES[m])]
    ours = {"_replace", "_asdict", "_make", "_fields"}  # of named tuples
    used = set()
    for module, node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute):
            if getattr(node.value, "id", None) == "self" and isinstance(node.ctx, ast.Store):
                ours.add(node.attr)
            used.add((module, node.attr))
    for module in FILES:
        for source, name in imports(module):
            if source not in FILES and part(module, 1) != "_versions":
                used |= {(module, word) for word in [*source.split("."), name or ""]}
    foreign = {(m, x) for m, x in used if x.startswith("_") and x not in ours}
    assert {(m, x) for m, x in foreign if not x.startswith(("__", "_mixkern"))} == set()


@pytest.mark.parametrize("op", sorted({part(m, 2) for m in FILES if part(m, 1) == "ops"} - {""}))
def test_every_operation_has_the_same_shape(op):
    # Users' pickles name the modules that hold the quantized classes.
    api = "quantizers" if op == "quant" else "api"
    wanted = {api, "op", "reference", "portable", "kernels.configs"}
    assert {name for name in wanted if f"mixkern.ops.{op}.{name}" not in FILES} == set()


def test_only_a_chooser_asks_which_gpu_it_is():
    askers = {
        module
        for module in FILES
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.Attribute) and node.attr in ("hopper", "capability")
    }
    assert {m for m in askers if not m.endswith((".configs", "._device.gpu"))} == set()
