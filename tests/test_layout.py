"""Imports point down the layout that docs/architecture.md describes, never up."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "dab_mm"
FRONT = "__init__"  # the package itself, which offers the public names
# From the top down. A new package must be given its place. Any other module is at the bottom.
LAYOUT = [
    {"__main__"},
    {"cli"},
    {FRONT},
    {"commands"},
    {"apis"},
    {"training"},
    {"visualization", "checkpoints", "exported", "evaluation", "data"},
    {"detection", "tracking"},
    {"layers", "association", "inference"},
    {"ops"},
    {"compat"},
]
DEPTHS = {part: depth for depth, parts in enumerate(LAYOUT) for part in parts}
DEPTHS = {path.stem: DEPTHS["compat"] for path in PACKAGE.glob("*.py")} | DEPTHS


def imported_names(source, package):
    """The full name of all that `source` imports, in functions and for type checkers too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def part_of(name):
    """The package or the module, directly below ``dab_mm``, that holds `name`."""
    part = f"{name}.".split(".")[1]
    return part if part in DEPTHS else FRONT


@pytest.fixture(scope="module")
def imports():
    """Pairs of a module and a name that it imports."""
    pairs = []
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        package = module.rpartition(".")[0]
        pairs += [(module, name) for name in imported_names(path.read_bytes(), package)]
    return pairs


@pytest.fixture(scope="module")
def own_imports(imports):
    """Those within the package, but for its version number, which any module may read."""
    pairs = [(module, name) for module, name in imports if is_within(name, "dab_mm")]
    return [(module, name) for module, name in pairs if name != "dab_mm.__version__"]


def test_every_form_of_import_is_seen():
    source = """
import dab_mm.cli as cli
if TYPE_CHECKING:
    from dab_mm import apis, Detector
def later():
    from ..ops import cpu
    from . import tokens
"""
    names = sorted(imported_names(source, "dab_mm.layers"))
    assert list(map(part_of, names)) == [FRONT, "apis", "cli", "layers", "ops"]
    assert "dab_mm.ops.cpu" in names


def test_every_package_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} <= DEPTHS.keys()


def test_imports_point_down(own_imports):
    upwards = [
        f"{module} imports {name}"
        for module, name in own_imports
        if DEPTHS[part_of(name)] < DEPTHS[part_of(module)]
    ]
    assert not upwards


def test_parts_of_one_rank_form_no_cycle(own_imports):
    order = TopologicalSorter()
    for module, name in own_imports:
        if part_of(module) != part_of(name):
            order.add(part_of(module), part_of(name))
    order.prepare()  # raises an error that names the cycle


def test_only_ops_imports_the_kernels(own_imports):
    importers = {
        module
        for module, name in own_imports
        if is_within(name, "dab_mm.ops.cpu") or is_within(name, "dab_mm.ops.cuda")
    }
    assert not {module for module in importers if not is_within(module, "dab_mm.ops")}


def test_the_package_uses_no_mocks(imports):
    assert not [module for module, name in imports if is_within(name, "unittest.mock")]
