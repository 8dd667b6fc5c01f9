"""Roles that wait for one another. A role is a generator, which yields for as long as it has to wait."""

from dataclasses import dataclass

from .values import Illegal, require

MOST_ROUNDS = 1000


@dataclass
class Barrier:
    count: int
    arrived: int = 0
    phase: int = 0

    def arrive(self, threads):
        self.arrived += threads
        require(self.arrived <= self.count, "too many arrivals")
        if self.arrived == self.count:
            self.arrived, self.phase = 0, self.phase + 1

    def wait(self, parity):
        while self.phase % 2 == parity:
            yield


def together(roles):
    """Each in turn runs until it must wait, so those that never do run in the order given."""
    while roles := [role for role in roles if next(role, "ended") != "ended"]:
        yield


def finish(work):
    for turn, _ in enumerate(work):
        if turn == MOST_ROUNDS:
            raise Illegal("deadlock")
