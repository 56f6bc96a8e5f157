"""Runs code written for TensorRT-LLM on this engine. Nothing changes until `install` is called."""

from scaffold_cpu.compat._install import install

__all__ = ["install"]
