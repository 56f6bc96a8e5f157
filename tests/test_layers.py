"""Imports point one way, as docs/architecture.md says, and no room reaches into another."""

import ast
import graphlib
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1] / "python"
# A room imports only from the rows below its own. A package's `__init__` gathers what is below it.
ROWS = [
    ["__main__"],
    ["cli"],
    ["server", "evaluation", "compat"],
    ["scaffolding"],
    ["scaffolding.methods"],
    ["scaffolding.controllers", "scaffolding.workers"],
    ["scaffolding.runtime"],
    ["scaffolding.tasks"],
    ["answers"],
    [""],
    ["llm"],
    ["engine"],
    ["text"],
    ["hub", "view"],
    ["records"],
    ["_native", "_pickles"],
]
DEPTH = {room: depth for depth, row in enumerate(ROWS) for room in row}
# What `Controller` asks its subclasses to declare.
DECLARATIONS = {"_inner", "_shared"}


def room_of(module):
    parts = module.split(".")[1:]
    return ".".join(parts[: 2 if parts[:1] == ["scaffolding"] else 1])


def modules():
    return {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (*ROOT.rglob("*.py"), *ROOT.rglob("*.pyi"))
    }


def import_graph():
    """Which of our modules each one imports, inside functions and for type checkers too."""
    files = modules()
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


def private_names(file):
    """Those that a file defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                defined.add(name)
            case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.ImportFrom(names=names):
                used.update(alias.name for alias in names if alias.name not in DEPTH)
    private = {name for name in defined | used if name[0] == "_" and not name.endswith("__")}
    return defined & private, used & private


def test_each_room_imports_only_from_the_rows_below_it():
    upward = [
        f"{module} imports {other}"
        for module, imported in import_graph().items()
        for other in imported
        if room_of(other) != room_of(module) and DEPTH[room_of(other)] <= DEPTH[room_of(module)]
    ]

    assert upward == []


def test_no_modules_import_each_other():
    graph = import_graph()

    # A cycle raises an error that lists its modules.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_no_room_uses_the_private_members_of_another():
    defined, used = defaultdict(set), defaultdict(set)
    for module, file in modules().items():
        own, wanted = private_names(file)
        defined[room_of(module)] |= own
        used[room_of(module)] |= wanted
    ours = set().union(*defined.values()) - DECLARATIONS

    reached = {room: (used[room] & ours) - defined[room] for room in DEPTH}
    assert {room: names for room, names in reached.items() if names} == {}


def test_a_room_is_entered_only_through_its_package():
    """Its `__init__` says what other rooms may use. The modules behind that are its own."""
    entered = [
        f"{module} imports {other}"
        for module, imported in import_graph().items()
        for other in imported
        if other.count(".") > 1 and other.split(".")[1:2] != module.split(".")[1:2]
    ]

    assert entered == []


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for module, file in modules().items():
        # Stand-ins have upstream's names, and the native module those of what it implements.
        if room_of(module) not in ("compat", "_native"):
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.ClassDef):
                    homes[node.name.lstrip("_")].append(module)

    assert {name: places for name, places in homes.items() if len(places) > 1} == {}
