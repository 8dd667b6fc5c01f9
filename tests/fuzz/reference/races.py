"""Finds races among blocks, threads or iterations, from a record of what each of them touched."""

from collections import defaultdict

import numpy as np

from .values import EXACT, Fault, fits, require


class Ledger:
    """An access is a "read", a "store", or an update that is named after its operation."""

    def __init__(self, lanes):
        self.lanes, self.accesses = lanes, defaultdict(list)

    def note(self, memory, where, lanes, kind, values=0.0):
        self.accesses[memory].append((where, lanes, kind, values))

    def check(self):
        """Several lanes may share an element if all read it, all store one value, or all update it in one way."""
        for memory, accesses in self.accesses.items():
            kinds = list(dict.fromkeys(kind for _, _, kind, _ in accesses))
            if kinds != ["read"]:
                self._check(memory, accesses, kinds)

    def _check(self, memory, accesses, kinds):
        size = memory.data.size
        addresses = np.arange(size).reshape(memory.data.shape)
        rows = [
            np.broadcast_arrays(addresses[where], lanes, kinds.index(kind), v) for where, lanes, kind, v in accesses
        ]
        places, lanes, numbers, values = (
            np.concatenate([a.ravel() for a in column]) for column in zip(*rows, strict=True)
        )

        def differ(column):
            sample, result = np.zeros(size), np.zeros(size, bool)
            sample[places] = column
            result[places[sample[places] != column]] = True
            return result[places]

        def of_kind(*names):
            return is_shared & np.isin(numbers, [kinds.index(name) for name in names if name in kinds])

        if not (is_shared := differ(lanes)).any():
            return
        clashes = is_shared & differ(numbers) | of_kind("store") & differ(values)
        require(~clashes, f"a race among {self.lanes}", Fault)
        if memory.dtype in EXACT:  # in any order, and however the terms are grouped
            largest, sums, products = np.abs(memory.data.ravel()), of_kind("Add", "atomic Add"), of_kind("Mult")
            np.add.at(largest, places[sums], np.abs(values[sums]))
            np.multiply.at(largest := np.maximum(largest, 1), places[products], np.abs(values[products]))
            require(
                fits(largest[places[sums | products]], memory.dtype) & (values[products] != 0).all(), "a sum rounds"
            )
