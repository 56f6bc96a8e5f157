"""What the installed package offers to programs, one fact a line.

To record a release: python tests/release/surface.py > tests/release/COMMIT/surface.txt
"""

import importlib
import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from enum import EnumMeta

from pydantic import BaseModel
from scaffold_cpu.cli import main
from scaffold_cpu.server import bodies
from scaffold_cpu.server.app import create_app
from scaffold_cpu.server.settings import ServerSettings

PACKAGES = (
    "scaffold_cpu",
    "scaffold_cpu.scaffolding",
    "scaffold_cpu.evaluation",
    "scaffold_cpu.compat",
)
COMMANDS = ("ask", "chat", "eval", "run", "serve", "view")
BODIES = {
    "/v1/completions": bodies.CompletionBody,
    "/v1/chat/completions": bodies.ChatBody,
    "/tokenize": bodies.TokenizeBody,
    "/detokenize": bodies.DetokenizeBody,
}


def offered():
    return {*_names(), *_flags(), *_routes()}


def _names():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"name {path}"
            yield from _arguments(path, thing)
            for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_") and not hasattr(Exception, member):
                    yield f"name {path}.{member}"
                    if inspect.isroutine(value):
                        yield from _arguments(f"{path}.{member}", value)


def _arguments(name, function):
    if isinstance(function, EnumMeta):  # Its signature is Python's, and differs by version.
        return
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for position, parameter in enumerate(parameters):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                yield f"keyword {name} {parameter.name}"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"position {name} {position} {parameter.name}"


def _flags():
    for command in COMMANDS:
        with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
            main([command, "--help"])
        for flag in re.findall(r"(?<![\w-])--[a-z][\w-]+", text.getvalue()):
            yield f"flag {command} {flag}"


def _routes():
    for route in create_app(
        _NoModel(), ServerSettings(model_name="none"), None, None, None, None
    ).routes:
        yield from (f"route {method} {route.path}" for method in route.methods)
    for path, body in BODIES.items():
        yield from (f"field {path} {name}" for name in _fields(body))


def _fields(body):
    for name, field in body.model_fields.items():
        name = field.alias or name
        yield name
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if inspect.isclass(kind) and issubclass(kind, BaseModel):
                yield from (f"{name}.{inner}" for inner in _fields(kind))


class _NoModel:
    """Routes can be listed without an engine."""

    def __getattr__(self, name):
        raise AssertionError(f"listing the routes used the model's {name}")


if __name__ == "__main__":
    print("\n".join(sorted(offered())))
