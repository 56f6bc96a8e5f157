"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1] / "python"
# What each part may import besides itself. The core is whatever no other part holds.
BELOW = {
    "__main__": {"cli"},
    "cli": {"server", "evaluation", "compat", "scaffolding", "core"},
    "server": {"scaffolding", "core"},
    "evaluation": {"scaffolding", "core"},
    "compat": {"scaffolding", "core"},
    "scaffolding": {"core"},
    "core": set(),
}


def part_of(module):
    name = module.removeprefix("scaffold_cpu.").partition(".")[0]
    return name if name in BELOW else "core"


def import_graph():
    """Which of our modules each one imports, inside functions and for type checkers too."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (*ROOT.rglob("*.py"), *ROOT.rglob("*.pyi"))
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                graph[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{source}.{alias.name}" for alias in node.names)
                graph[module].update(name if name in files else source for name in names)
    return {module: imported & files.keys() for module, imported in graph.items()}


def test_each_part_imports_just_the_parts_below_it():
    found = {part: set() for part in BELOW}
    for module, imported in import_graph().items():
        found[part_of(module)] |= set(map(part_of, imported)) - {part_of(module)}

    assert found == BELOW


def test_no_modules_import_each_other():
    graph = import_graph()
    # A cycle raises an error that lists its modules.
    order = list(graphlib.TopologicalSorter(graph).static_order())

    assert order.index("scaffold_cpu._native") < order.index("scaffold_cpu.llm")
