"""What a benchmark is made of."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

OURS = "ours"


def family(name: str) -> str:
    """Configurations of one rival are named "rival/configuration"; the fastest of them stands for the rival."""
    return name.partition("/")[0]


@dataclass(frozen=True)
class Candidate:
    """`function` takes a case's inputs. `reference` takes them in float32, and gives what `function` must.

    `dtypes` are those of the results, if they differ from the first input's.
    """

    function: Callable[..., Any]
    reference: Callable[..., Any]
    compiles: bool = False
    dtypes: tuple[torch.dtype, ...] = ()
    tolerance: float = 0  # as a share of the largest value, if not that of the dtype


@dataclass(frozen=True)
class Case:
    """One piece of work. A call of a candidate does it `repeats` times, with `flops` operations each time."""

    name: str
    inputs: Callable[[str], Sequence[torch.Tensor]]
    candidates: dict[str, Candidate]
    flops: float = 0
    repeats: int = 1


def label(sizes: Iterable[int], suffix: str = "") -> str:
    return f"{'x'.join(map(str, sizes))} {suffix}".strip()


def random_inputs(
    dtype: torch.dtype, *shapes: tuple[int, ...], trained: int = 0
) -> Callable[[str], list[torch.Tensor]]:
    """Makes tensors of which the first `trained` need gradients."""
    return lambda device: [
        torch.randn(shape, dtype=dtype, device=device, requires_grad=index < trained)
        for index, shape in enumerate(shapes)
    ]


@dataclass
class Row:
    """What was measured for one case, by candidate."""

    case: str
    unit: str
    flops: float = 0
    values: dict[str, float] = field(default_factory=dict)
    configurations: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def best_rival(self) -> float:
        """0 if none was measured."""
        return min((value for name, value in self.values.items() if name != OURS), default=0)

    def ratio(self, above: str, below: str) -> float | None:
        return self.values[above] / self.values[below] if above in self.values and below in self.values else None


def over(rows: list[Row], fold: Callable[[list[float]], float], above: str, below: str) -> float | None:
    """A figure over all rows counts only if every one of them was measured."""
    ratios = [ratio for row in rows if (ratio := row.ratio(above, below)) is not None]
    return fold(ratios) if rows and len(ratios) == len(rows) else None


@dataclass(frozen=True)
class Goal:
    """`value` is None when something it needs was not measured."""

    description: str
    value: float | None
    comparison: str
    bound: float

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not measured"
        return (
            "met" if (self.value >= self.bound if self.comparison == ">=" else self.value <= self.bound) else "MISSED"
        )


def least_speed(rows: list[Row], rival: str, bound: float) -> Goal:
    return Goal(f"least speed over {rival}", over(rows, min, rival, OURS), ">=", bound)


def mean_speed(rows: list[Row], rival: str, bound: float) -> Goal:
    return Goal(f"mean speed over {rival}", over(rows, statistics.geometric_mean, rival, OURS), ">=", bound)


@dataclass(frozen=True)
class Section:
    """`measure` takes a case and a device, and yields rows.

    With `prepare`, several processes call that for their shares of the cases, and then take turns to measure them.
    """

    name: str
    cases: list[Case]
    measure: Callable[[Case, str], Iterator[Row]]
    goals: Callable[[list[Row]], list[Goal]]
    device: str = "cuda"
    prepare: Callable[[Case, str], None] | None = None
