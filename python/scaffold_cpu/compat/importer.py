"""Decides where each `tensorrt_llm` module comes from.

The real `tensorrt_llm/__init__.py` loads the GPU runtime, so it is never run. In its place
stands a module whose `__path__` points into the checkout.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from scaffold_cpu.records import Overrides, require_positive

from .hooks import find_source
from .modules import runtime_modules, scaffolding_modules
from .substitutes import Substitutes
from .task_result import add_result

PACKAGE = "tensorrt_llm"

_TASK_MODULE = f"{PACKAGE}.scaffolding.task"


def install(
    checkout: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | Mapping[str, str] | None = None,
    max_tokens: int | None = None,
) -> None:
    """Make `import tensorrt_llm` work without a GPU, for the rest of this process.

    With `checkout`, a clone of TensorRT-LLM, `tensorrt_llm.scaffolding` is the clone's own.
    Without one it is `scaffold_cpu.scaffolding`, and `TRTLLMWorker` is `CpuWorker`.

    `model` is loaded in place of every model that the code names; a mapping replaces only its
    keys. `max_tokens` caps every request. Calling again is harmless, and changes only the
    overrides that are given, but a process cannot switch to another checkout.
    """
    package = None if checkout is None else _find_package(checkout)
    if max_tokens is not None:
        require_positive(max_tokens=max_tokens)

    installed = next((each for each in sys.meta_path if isinstance(each, UpstreamFinder)), None)
    if installed is None:
        if PACKAGE in sys.modules:
            raise RuntimeError(f"{PACKAGE} is already imported: call install() before that")
        sys.meta_path.insert(0, UpstreamFinder(package))
    elif installed.package != package:
        source = installed.package or "scaffold_cpu.scaffolding"
        raise RuntimeError(f"{PACKAGE} already comes from {source}: restart Python to change that")

    if not isinstance(substitutes := Overrides.active, Substitutes):
        substitutes = Overrides.active = Substitutes()
    if model is not None:
        substitutes.set_models(model)
    substitutes.max_tokens = max_tokens or substitutes.max_tokens


def _find_package(checkout: str | os.PathLike[str]) -> Path:
    """The `tensorrt_llm` folder, given either it or the root of the clone."""
    root = Path(checkout).expanduser().resolve()
    for package in (root / PACKAGE, root):
        if package.name == PACKAGE and (package / "scaffolding" / "__init__.py").is_file():
            return package
    raise ValueError(f"{root} is not a TensorRT-LLM checkout: it has no {PACKAGE}/scaffolding")


class UpstreamFinder(MetaPathFinder, Loader):
    """Serves the stand-ins, and the rest from `package`, a checkout's `tensorrt_llm` folder."""

    def __init__(self, package: Path | None) -> None:
        self.package = package
        self._stand_ins = runtime_modules(package)
        if package is None:
            self._stand_ins |= scaffolding_modules()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE:
            return None
        if name in self._stand_ins:
            spec = ModuleSpec(name, self, origin="scaffold_cpu.compat", is_package=True)
            if name == PACKAGE and self.package is not None:
                spec.submodule_search_locations = [str(self.package)]
            return spec
        found = find_source(name, path, _supply_task_result if name == _TASK_MODULE else None)
        # A name missing from the checkout's own scaffolding is an ordinary mistake.
        if found is None and name.rpartition(".")[0] in self._stand_ins:
            raise ModuleNotFoundError(self._explain_missing(name), name=name)
        return found

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._stand_ins[module.__name__])
        # Python's "cannot import name" quotes this, which tells the reader what is going on.
        module.__file__ = "<stand-in from scaffold_cpu.compat>"

    def _explain_missing(self, name: str) -> str:
        if self.package is None and name.startswith(f"{PACKAGE}.scaffolding."):
            return f"{name} exists only in TensorRT-LLM: name a checkout with --trtllm or install()"
        return f"No module named {name!r}: scaffold_cpu has no stand-in for it"


def _supply_task_result(module: ModuleType) -> None:
    add_result(module.GenerationTask)
