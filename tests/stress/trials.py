"""What a case is, and how it is judged. A case takes a `Bench`, and returns a `Trial`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Bench:
    """`settings` holds context managers that last as long as the case."""

    device: str
    is_small: bool
    settings: ExitStack = field(default_factory=ExitStack)

    def size(self, full, small):
        return small if self.is_small else full

    def integers(self, *shape, dtype=torch.float16, most=2):
        return torch.randint(-most, most + 1, shape, dtype=torch.int8, device=self.device).to(dtype)

    def scales(self, *shape, dtype=torch.float16):
        """Powers of two, which keep a matmul exact."""
        return (1 << (self.integers(*shape, dtype=torch.int32, most=1) + 1)).to(dtype) / 2


@dataclass(frozen=True)
class Trial:
    """`run` gives new tensors. `reference` gives their values, where those are exact before one last rounding."""

    run: Callable
    reference: Callable | None = None


def with_gradients(bench, function, *inputs):
    """A call that gives the results of `function`, and then the inputs' gradients for fixed integer pulls."""
    leaves, pulls = [tensor.requires_grad_() for tensor in inputs], []

    def pull_for(result):
        return bench.integers(*result.shape, dtype=result.dtype) if result.dim() else torch.ones_like(result)

    def run(function=function, dtype=None):
        given = [leaf.to(dtype) for leaf in leaves] if dtype else leaves
        results = as_tuple(function(*given))
        pulls.extend(pull_for(result) for result in results[len(pulls) :])
        copies = [pull.to(result.dtype, copy=True) for pull, result in zip(pulls, results, strict=True)]
        return *(result.detach() for result in results), *torch.autograd.grad(results, given, copies)

    return run


def as_tuple(results):
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def bits(tensor):
    return tensor.view(_WORDS[tensor.element_size()])


def inexact(number, actual, expected):
    actual, expected = actual.double(), expected.to(actual.device, actual.dtype).double()
    count = int(((actual != expected) & ~(actual.isnan() & expected.isnan())).sum())
    return f"result {number} differs from the reference in {count} of {actual.numel()} elements" if count else None


def faults_of(trial, runs):
    """Every run must give the first one's bits. The host waits only at the end, so the runs follow closely."""
    first = as_tuple(trial.run())
    expected = as_tuple(trial.reference()) if trial.reference else None
    faults = (
        [inexact(number, *pair) for number, pair in enumerate(zip(first, expected, strict=True))] if expected else []
    )
    differs = torch.zeros(runs, len(first), dtype=torch.bool, device=first[0].device)
    for run in range(1, runs):
        results = as_tuple(trial.run())
        differs[run] = torch.stack([(bits(a) != bits(b)).any() for a, b in zip(results, first, strict=True)])
        for result in results:  # the next run gets this memory, which must not hold the answer already
            bits(result).fill_(-1)
    for number, count in enumerate(differs.sum(0).tolist()):
        faults.append(f"result {number} differs from the first run's in {count} of {runs} runs" if count else None)
    return list(filter(None, faults))
