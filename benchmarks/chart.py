"""Draw one model's speeds: a row of panels for each weight width, a panel for each workload."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from .report import rates_by_engine
from .results import Result
from .rivals import RIVALS

_WIDTHS = {"8-bit weights": "ours:q8", "4-bit weights": "ours:q4"}
_OUR_COLOUR, _PEER_COLOUR = "#1f6feb", "#a8b1bb"


def draw(result: Result, file: Path) -> None:
    rates = rates_by_engine(result)
    workloads = list(next(iter(rates.values())))
    figure = Figure(figsize=(1.6 + 1.9 * len(workloads), 3.4), layout="constrained")
    figure.suptitle(f"Tokens per second: SmolLM2-{result.model}, {result.threads} threads")
    grid = figure.subplots(len(_WIDTHS), len(workloads), sharex="col", sharey="row", squeeze=False)
    for panels, (width, ours) in zip(grid, _WIDTHS.items(), strict=True):
        engines = [engine for engine in (*RIVALS[ours], ours) if engine in rates]
        labels = [engine.replace("ours", "scaffold_cpu").replace(":", " ") for engine in engines]
        colours = [_OUR_COLOUR if engine == ours else _PEER_COLOUR for engine in engines]
        panels[0].set_ylabel(width)
        for panel, workload in zip(panels, workloads, strict=True):
            speeds = [median(rates[engine].get(workload, [0])) for engine in engines]
            texts = [f"{speed:,.0f}" if speed else "not run" for speed in speeds]
            panel.bar_label(panel.barh(labels, speeds, color=colours), texts, padding=3)
            panel.margins(x=0.35)
            panel.set_xticks([])
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    for panel, workload in zip(grid[0], workloads, strict=True):
        panel.set_title(workload, loc="left")
    # Text stays text, and the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(file, metadata={"Date": None})
