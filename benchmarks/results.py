"""Raw results on disk: one JSON file for each kind of measurement and each model."""

import functools
import json
import platform
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    kind: str
    model: str
    machine: str
    threads: int
    rows: list[dict]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)
        (folder / f"{self.kind}-{self.model}.json").write_text(text + "\n")


def load(folder: Path) -> list[Result]:
    results = []
    for file in sorted(folder.glob("*.json")):
        fields = json.loads(file.read_text())
        if fields.pop("format_version", None) != FORMAT_VERSION:
            raise ValueError(f"{file} is not a result in format {FORMAT_VERSION}")
        results.append(Result(**fields))
    return results


@functools.cache
def cpu_facts() -> dict[str, str]:
    """The fields of /proc/cpuinfo, or none where it is missing."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def describe_machine() -> str:
    facts = cpu_facts()
    name = facts.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{name}, {platform.system()}"
