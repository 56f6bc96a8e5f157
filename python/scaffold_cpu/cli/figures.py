"""A comparison of runs, as text and as a chart of accuracy against tokens."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any

from scaffold_cpu.evaluation import CONFIDENCE, Comparison, CurvePoint, Pair, Summary
from scaffold_cpu.records import FileError, check_output, replacing

_INTERVAL = f"{CONFIDENCE:.0%} interval"
_COUNTS = ("total_samples", "truncated_samples", "unsupported_samples")
_VALUE_COLUMNS = 60
_SUFFIXES = (".png", ".svg", ".pdf")
# With more runs, the legend would cover the points, and they would cover each other.
_RUNS_INSIDE = 5


def format_comparison(comparison: Comparison) -> str:
    if comparison.is_crowded:
        return _settings(comparison)
    parts = [_runs(comparison.summaries), "\n".join(_cut_samples(comparison.summaries))]
    for summary, curve in zip(comparison.summaries, comparison.curves, strict=True):
        if len(curve) > 1:
            parts.append(f"{summary.name}, by the number of samples:\n{_curve(curve)}")
    parts += map(_verdict, comparison.pairs)
    return "\n\n".join(filter(None, parts))


def _settings(comparison: Comparison) -> str:
    rows = [
        (
            row.name,
            f"{len(row.seeds)}",
            f"{row.curve[-1].accuracy:.3f}",
            "{:.3f} to {:.3f}".format(*row.curve[-1].confidence_interval),
            f"{row.curve[-1].tokens_per_problem:,.1f}",
            f"+{row.wins} -{row.losses}, p = {row.p_value:.2g}",
        )
        for row in comparison.table
    ]
    head = ("setting", "seeds", "accuracy", _INTERVAL, "tokens per problem", "against the best")
    totals = [sum(getattr(each, name) or 0 for each in comparison.summaries) for name in _COUNTS]
    counts = "{:,} problems. Of {:,} samples, {:,} hit the token limit and {:,} are unsupported."
    return f"{_table([head, *rows])}\n\n{counts.format(comparison.table[0].problems, *totals)}"


def _runs(summaries: Sequence[Summary]) -> str:
    costs = ("tokens", "discarded", "prefill", "seconds")
    rows = [
        (
            summary.name,
            f"{summary.correct}/{summary.problems}",
            f"{summary.accuracy:.3f}",
            "{:.3f} to {:.3f}".format(*summary.confidence_interval),
            f"{summary.truncated}",
            f"{summary.tokens:,}",
            f"{summary.discarded_tokens:,}",
            "-" if summary.prefill_tokens is None else f"{summary.prefill_tokens:,}",
            f"{summary.seconds:.1f}",
        )
        for summary in summaries
    ]
    return _table([("run", "correct", "accuracy", _INTERVAL, "truncated", *costs), *rows])


def _cut_samples(summaries: Sequence[Summary]) -> Iterator[str]:
    for summary in summaries:
        of_all = f"of {summary.total_samples} samples"
        if summary.truncated_samples:
            yield f"{summary.name}: {summary.truncated_samples} {of_all} hit the token limit"
        if count := summary.samples_ended_in_thinking:
            yield f"{summary.name}: {count} {of_all} ended in their thinking, with no answer"
        if count := summary.unsupported_samples:
            yield (
                f"{summary.name}: {count} {of_all} need what Monty lacks, and count as not right; "
                f"{summary.unsupported} of these unsupported ones were chosen"
            )


def _curve(curve: Sequence[CurvePoint]) -> str:
    rows = [
        (
            f"{point.samples}",
            f"{point.accuracy:.3f}",
            "{:.3f} to {:.3f}".format(*point.confidence_interval),
            "-" if point.pass_at_k is None else f"{point.pass_at_k:.3f}",
            f"{point.tokens_per_problem:,.1f}",
        )
        for point in curve
    ]
    return _table([("samples", "accuracy", _INTERVAL, "pass@k", "tokens per problem"), *rows])


def _verdict(pair: Pair) -> str:
    if pair.p_value < 1 - CONFIDENCE:
        verdict = f"{pair.a if pair.wins > pair.losses else pair.b} is better"
    else:
        verdict = "this could be chance"
    score = f"wins {pair.wins}, losses {pair.losses}, p = {pair.p_value:.3g}"
    lines = [f"{pair.a} against {pair.b}: {score}: {verdict}"]
    lines += [
        f"  {name} differs: {_short(a)} against {_short(b)}"
        for name, (a, b) in pair.differences.items()
    ]
    return "\n".join(lines)


def _short(value: object) -> str:
    text, half = "none" if value is None else repr(value), _VALUE_COLUMNS // 2
    return text if len(text) <= _VALUE_COLUMNS else f"{text[:half]}...{text[-half:]}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, figures, widths)])
        for name, *figures in rows
    )


def check_plot_path(path: Path, in_use: Mapping[Path, str]) -> None:
    """Refuse now what would fail after the whole evaluation. `in_use` names the run's files."""
    if find_spec("matplotlib") is None:
        raise ImportError('matplotlib is missing. It is in the eval extra: pip install ".[eval]"')
    if path.suffix.lower() not in _SUFFIXES:
        raise FileError(path, f"the name of a plot must end in {', '.join(_SUFFIXES)}")
    check_output(path, "the plot", in_use)


def draw_comparison(comparison: Comparison, path: Path) -> None:
    """A curve is a line in its confidence band, under its pass@k. One count is a point."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    named: Any = comparison.table if comparison.is_crowded else comparison.summaries
    curves = [row.curve for row in named] if comparison.is_crowded else comparison.curves
    # A dollar sign in a run's name is not mathematics, and an SVG keeps its text as text.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        is_crowded = len(curves) > _RUNS_INSIDE
        figure = Figure(figsize=(9, 5) if is_crowded else (6.4, 4.2), layout="constrained")
        axes = figure.subplots()
        legend: dict[str, Any] = {}
        verb, costs = _costs(curves)
        # Seven markers and ten colours give seventy different pairs.
        runs = zip(named, curves, costs, cycle("osD^vPX"))
        for number, (summary, curve, cost, marker) in enumerate(runs):
            legend |= _draw_run(axes, _legible(summary.name), curve, cost, f"C{number}", marker)
        place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if is_crowded else {}
        axes.legend(legend.values(), legend.keys(), fontsize="small", **place)

        problems = comparison.summaries[0].problems
        axes.set_title(f"{problems} problems, {CONFIDENCE:.0%} confidence intervals")
        axes.set_xlabel(f"Tokens {verb} per problem")
        axes.set_ylabel("Accuracy")
        tokens = [each for cost in costs for each in cost]
        if len(tokens) > len(curves) and max(tokens) >= 5 * min(tokens) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_xlim(0, 1.15 * max(1, *tokens))
        if not is_crowded:
            axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1, decimals=0))
        axes.grid(alpha=0.3)
        with replacing(path) as draft:
            figure.savefig(draft, dpi=150, format=path.suffix[1:].lower())


def _costs(curves: Sequence[Sequence[CurvePoint]]) -> tuple[str, list[list[float]]]:
    """Generated tokens alone would hide a scorer's work, but older files hold no others."""
    if any(point.computed_per_problem is None for curve in curves for point in curve):
        return "generated", [[point.tokens_per_problem for point in curve] for curve in curves]
    return "computed", [[point.computed_per_problem or 0 for point in curve] for curve in curves]


def _draw_run(
    axes: Any, name: str, curve: Sequence[CurvePoint], tokens: list[float], colour: str, marker: str
) -> dict[str, Any]:
    """Gives the run's entries in the legend."""
    accuracy = [point.accuracy for point in curve]
    low, high = zip(*(point.confidence_interval for point in curve), strict=True)
    if len(curve) == 1:
        error = [[accuracy[0] - low[0]], [high[0] - accuracy[0]]]
        bars = {"elinewidth": 0.6, "capsize": 3}
        return {name: axes.errorbar(tokens, accuracy, error, fmt=marker, color=colour, **bars)}
    axes.fill_between(tokens, low, high, color=colour, alpha=0.15, linewidth=0)
    (line,) = axes.plot(tokens, accuracy, color=colour, marker=marker)
    (passes,) = axes.plot(tokens, [point.pass_at_k for point in curve], "--", color=colour)
    for point, cost in zip(curve, tokens, strict=True):
        place, style = (cost, point.accuracy), {"ha": "center", "size": "small"}
        axes.annotate(point.samples, place, (0, -14), textcoords="offset points", **style)
    return {name: line, f"{name}: pass@k": passes}


def _legible(name: str) -> str:
    """XML has no way to hold control characters, nor the halves that stand for a bad byte."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
