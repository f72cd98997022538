"""The layout that docs/architecture.md describes."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "vitedge").rglob("*.py")
}
# The table in the docs is the one list of the layers. Each may import only from those below it.
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def imports_of(module):
    """Those inside functions too."""
    package = FILES[module].relative_to(ROOT).parent.parts
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) - node.level + 1] if node.level else ()
            source = ".".join([*above, *filter(None, [node.module])])
            names = (f"{source}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else source for name in names}
    return found


IMPORTS = {module: imports_of(module) for module in FILES}


def layer_of(module):
    return next((part for part in module.split(".")[1:2] if part in LAYERS), None)


def test_the_docs_list_every_package():
    assert sorted(LAYERS) == sorted(path.parent.name for path in ROOT.glob("vitedge/*/__init__.py"))


def test_no_layer_imports_one_above_it():
    upward = [
        f"{module} imports {other}"
        for module in filter(layer_of, FILES)
        for other in filter(layer_of, IMPORTS[module] & FILES.keys())
        if LAYERS.index(layer_of(other)) < LAYERS.index(layer_of(module))
    ]
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    ours = {module: IMPORTS[module] & FILES.keys() - {module} for module in FILES}
    assert len(list(TopologicalSorter(ours).static_order())) == len(FILES)


def test_the_runtime_stands_alone_and_prediction_needs_nothing_from_device():
    for module in (name for name in FILES if layer_of(name) == "runtime"):
        assert not re.search(r"^\s*(from|import) (vitedge|torch)", FILES[module].read_text(), re.M)
        assert all(layer_of(other) == "runtime" for other in IMPORTS[module] & FILES.keys())
        if ".device" not in module:
            assert not [other for other in IMPORTS[module] if ".device" in other], module


def test_the_tests_mirror_the_source():
    """`targets/` has those that need another machine, or a stand-in for one."""
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == {*LAYERS, "targets"}
