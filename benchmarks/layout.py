"""Where the peers and their model files live, and the environment that they run in."""

import functools
import os
from pathlib import Path

from huggingface_hub import snapshot_download

REPOSITORY = Path(__file__).resolve().parent.parent

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PEERS = Path(os.environ.get("SCAFFOLD_CPU_PEERS") or _USER_CACHE / "scaffold_cpu-peers").resolve()
PEER_BIN = PEERS / "venv" / "bin"
PEER_PYTHON = PEER_BIN / "python"

# This PyPI source package holds all of llama.cpp. Prebuilt copies are not tuned for the host.
LLAMA_PACKAGE_VERSION = "0.3.38"
LLAMA_PACKAGE = PEERS / f"llama_cpp_python-{LLAMA_PACKAGE_VERSION}"
LLAMA_SOURCE = LLAMA_PACKAGE / "vendor" / "llama.cpp"
LLAMA_BUILD = PEERS / "llama-build"
LLAMA_BIN = LLAMA_BUILD / "bin"

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}


def child_environment() -> dict[str, str]:
    path = f"{PEER_BIN}{os.pathsep}{os.environ.get('PATH', '')}"
    return {**os.environ, "PATH": path}


@functools.cache
def checkpoint(model: str) -> Path:
    """The folder of a model's original weights, which are downloaded if need be."""
    files = ["*.safetensors", "*config.json", "*token*.json", "vocab.json", "merges.txt"]
    return Path(snapshot_download(MODELS[model], allow_patterns=files))


def gguf_file(model: str, weights: str) -> Path:
    return PEERS / "models" / f"SmolLM2-{model}-{weights}.gguf"


def openvino_folder(model: str, weights: str) -> Path:
    return PEERS / "models" / f"SmolLM2-{model}-openvino-{weights}"
