"""The names by which pickles know our classes."""

import importlib
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

# Releases before 0.2 pickled a class under its private module. For each place that has such
# classes now, the modules that those pickles name and that are gone.
_FORMER_MODULES = {
    "": "guided_decoding looper outputs result sampling_params tokenizer",
    ".records.outputs": "tool_calls records.tool_calls",
    ".hub.tokenizer_config": "_tokenizer_config",
    ".compat.llm": "compat._llm",
    ".answers.votes": "scaffolding.answers scaffolding.answers.calls",
    ".scaffolding": "scaffolding.messages scaffolding.result scaffolding.scope scaffolding.task "
    "scaffolding.task_collection scaffolding.worker scaffolding.tasks.conversation "
    "scaffolding.runtime.hints",
    ".scaffolding.runtime.branches": "scaffolding.runtime.scope scaffolding.runtime.seeds",
    ".evaluation": "evaluation.curve evaluation.report evaluation.summary",
}


def publish(package: Mapping[str, Any]) -> None:
    """Make the package, given by its globals, the `__module__` of its public classes.

    New pickles then name only public places, and the modules behind those are free to move.
    """
    for name in package["__all__"]:
        if isinstance(public := package[name], type):
            nested = (each for each in vars(public).values() if isinstance(each, type))
            for each in (public, *(n for n in nested if n.__qualname__.startswith(f"{name}."))):
                each.__module__ = package["__name__"]


def find_former_modules() -> None:
    """Python imports a package before it looks for a module in it, so this comes in time."""
    for home, names in _FORMER_MODULES.items():
        for name in names.split():
            module = sys.modules[f"scaffold_cpu.{name}"] = ModuleType(f"scaffold_cpu.{name}")
            vars(module)["__getattr__"] = partial(_class_in, f"scaffold_cpu{home}")


def _class_in(home: str, name: str) -> Any:
    if name.startswith("__"):  # Tools that inspect every module must not set off an import.
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)
