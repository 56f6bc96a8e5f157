"""Runs code written for TensorRT-LLM on this engine. Nothing changes until `install` is called."""

from .importer import install
from .runner import run_module as run_module
from .runner import run_script as run_script

__all__ = ["install"]
