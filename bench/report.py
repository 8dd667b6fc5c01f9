"""Results as a table, as JSON and as a plot."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.cases import OURS, Goal, Row

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """`failure` says why the section as a whole ended early."""

    section: str
    rows: list[Row]
    goals: list[Goal]
    seconds: float
    failure: str | None = None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.values))

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.rows[0].flops else self.rows[0].unit


def _figure(row: Row, name: str) -> float:
    value = row.values.get(name, math.nan)
    return row.flops / value / 1e6 if row.flops else value


def _cell(row: Row, name: str) -> str:
    """Beside a rival's figure stands how many times better ours is."""
    if name not in row.values:
        return "-"
    ratio = row.ratio(name, OURS) if name not in (OURS, "output") else None
    return f"{_figure(row, name):.4g}" + (f" ({ratio:.2f}x)" if ratio else "")


def table(result: Result) -> str:
    lines = [f"{result.section} [{result.seconds:.0f} s]"]
    if result.names:
        grid = [[result.unit, *result.names]]
        grid += [[row.case, *(_cell(row, name) for name in result.names)] for row in result.rows]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in grid]
    failures: dict[str, list[str]] = {}
    for row in result.rows:
        for name, reason in row.failures.items():
            failures.setdefault(reason, []).append(f"{name} on {row.case}")
    for reason, (first, *others) in failures.items():
        lines.append(f"  FAILED {first}{f' and {len(others)} more' if others else ''}: {reason}")
    if result.failure:
        lines.append(f"  FAILED: {result.failure}")
    for goal in result.goals:
        value = "-" if goal.value is None else f"{goal.value:.3f}"
        lines.append(f"  {goal.description}: {value}, goal {goal.comparison} {goal.bound:.3g}: {goal.verdict}")
    return "\n".join(lines)


def write_json(path: Path, machine: dict[str, str], results: list[Result]) -> None:
    content = {"version": _FORMAT_VERSION, "machine": machine, "sections": [asdict(result) for result in results]}
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_plot(path: Path, title: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    shown = [result for result in results if result.names]
    names = dict.fromkeys([OURS, *(name for result in shown for name in result.names)])
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    heights = [4 + len(result.rows) * (len(result.names) + 1) for result in shown]
    if not shown:
        return
    figure = Figure(figsize=(9, 1 + 0.09 * sum(heights) + 0.5 * len(shown)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
    for panel, result in zip(panels, shown, strict=True):
        thickness = 1 / (len(result.names) + 1)
        for position, name in enumerate(result.names):
            offset = (position - (len(result.names) - 1) / 2) * thickness
            places = [index + offset for index in range(len(result.rows))]
            panel.barh(places, [_figure(row, name) for row in result.rows], thickness, label=name, color=colours[name])
        panel.set_yticks(range(len(result.rows)), [row.case for row in result.rows])
        panel.invert_yaxis()
        better = "higher" if result.rows[0].flops else "lower"
        panel.set_title(f"{result.section}: {result.unit}, {better} is better", loc="left", fontsize="medium")
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    figure.savefig(path, dpi=110)


def write_ratios(path: Path, title: str, results: list[Result]) -> None:
    """For sections of many cases: our speed over the best rival's, against the rival's time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 2.5 * len(results)), layout="constrained")
    figure.suptitle(title)
    for panel, result in zip(figure.subplots(max(len(results), 1), squeeze=False)[:, 0], results, strict=False):
        pairs = [(row.best_rival, row.values[OURS]) for row in result.rows if row.best_rival and OURS in row.values]
        panel.scatter([theirs for theirs, _ in pairs], [theirs / ours for theirs, ours in pairs], s=12)
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(xscale="log", yscale="log", xlabel="the rival's time, us", ylabel="our speed over it")
        panel.set_title(result.section, loc="left", fontsize="medium")
    figure.savefig(path, dpi=110)
