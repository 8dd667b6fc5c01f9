"""Whole programs. A seed's theme favours some statements, since a fault often needs several of a kind to show."""

import itertools
import os

import torch

from . import accumulations, edges, effects, faults, numerics, persistent, roles, scalar_code, statements
from .draft import Draft, Index
from .harness import expected_values, has_its_fault
from .kernels import attention, chained, extras, matmul, sequence, stream
from .reference import Illegal, require

MOST_LINES = 70
MOST_PARAMETERS = 24

FAVOURED = {
    "accumulation": accumulations.STATEMENTS,
    "threads": scalar_code.STATEMENTS | effects.STATEMENTS,
    "edges": edges.STATEMENTS,
    "numbers": numerics.STATEMENTS,
}
# Seeds take these in turn. Their number is odd, so that each meets the harness's 64-bit addresses.
THEMES = ("tiles", "accumulation", "roles", "edges", "faults", "tiles", "numbers", "thin", "threads", "barriers")
THEMES += ("tiles", "faults", "persistent")


def theme_of(seed):
    return THEMES[seed % len(THEMES)]


def target_has_roles():
    """Triton, which also serves AMD cards, refuses those that use barriers."""
    target = os.environ.get("TILE_TARGET", "")
    return not target.startswith(("triton", "hip", *["cuda"] * bool(torch.version.hip)))


def generate(seed, with_roles=None):
    """A legal program's source, and its tensors after the call. Drafts that round or grow too large are dropped.

    By default it may have warp roles unless `TILE_TARGET` refuses them.
    """
    for attempt in itertools.count():
        try:
            d = start(seed, attempt, theme_of(seed), with_roles)
            if d.theme == "persistent":
                d.write(d.choice([persistent.persistent_launch] * 2 + [persistent.irregular_launch]))
            else:
                for _ in range(d.weighted({1: 12, 2: 1})):
                    launch(d, work)
            source = finished(d)
            return source, expected_values(source)
        except Illegal:
            continue


def generate_faulty(seed, with_roles=None):
    """The source of a program with one mistake, which the reference finds and the compiler must refuse."""
    for attempt in itertools.count():
        try:
            d = start(seed, attempt, ("tiles", "tiles", "roles", "barriers")[seed // len(THEMES) % 4], with_roles)
            launch(d, lambda d: faults.plant(d, faults.PLANTERS[seed % len(faults.PLANTERS)]), may_persist=False)
            if has_its_fault(source := finished(d)):
                return source
        except Illegal:
            continue


def program_for(seed):
    """What a run of the fuzzer tries: as `generate`, but for some seeds a faulty program and None."""
    return (generate_faulty(seed), None) if theme_of(seed) == "faults" else generate(seed)


def start(seed, attempt, theme, with_roles):
    d = Draft(f"{seed}/{attempt // 20}")  # keeping the style through many drafts keeps the mix of styles
    with_roles = target_has_roles() if with_roles is None else with_roles
    d.theme = "tiles" if theme == "faults" or (theme in ("roles", "barriers") and not with_roles) else theme
    d.statements = dict(statements.SIMPLE)
    for name, writers in FAVOURED.items():
        share = 80 if name == theme else 4 if d.theme in ("roles", "barriers") else 2
        d.statements |= {writer: share * weight / sum(writers.values()) for writer, weight in writers.items()}
    if theme == "thin" or (d.theme == "barriers" and d.chance(0.3)):
        d.make_thin()
    d.seed(f"{seed}/{attempt}")
    return d


def finished(d):
    require(d.tensors and len(d.lines) <= MOST_LINES and len(d.parameters) <= MOST_PARAMETERS, "too large")
    names_threads = any("get_thread_binding" in line or "T.ws(" in line for line in d.lines)
    require(not (d.must_not_name_threads and names_threads), "an unclear atomic, if only where nothing runs")
    return d.source()


def launch(d, body, may_persist=True):
    d.start_launch()
    if d.theme in ("roles", "barriers"):
        roles.enlarge_block(d)
    grid = d.choice([[1], [2], [2], [3], [2, 1], [2, 2], [1, 3], [2, 1, 2]] + [[1]] * 3 * (d.theme == "edges"))
    persistent = may_persist and d.theme != "barriers" and d.chance(0.2)
    waves = [d.randint(1, 2)] if persistent else grid
    names = [d.name("b") for _ in waves]
    sizes = ", ".join(d.scalar(size) if d.chance(0.15) else str(size) for size in waves)
    targets = names[0] if len(names) == 1 else f"({', '.join(names)})"
    d.top = len(d.lines)
    with d.block(f"with T.Kernel({sizes}, threads={d.threads}) as {targets}:"):
        if not persistent:
            if d.chance(0.15):
                d.emit(f"T.use_swizzle({d.randint(1, 3)})")
            own_work(d, names, grid)
            body(d)
            return
        if d.chance(0.4):
            statements.load(d)
            d.tiles[-1].is_frozen = True
        tiles = [d.name("w") for _ in grid]
        if len(grid) == 1:
            header = f"for {tiles[0]} in range({names[0]}, {grid[0]}, {waves[0]}):"
        else:
            header = f"for {', '.join(tiles)} in T.Persistent({grid}, {waves[0]}, {names[0]}, {d.randint(1, 3)}):"
        with d.block(header):
            own_work(d, tiles, grid)
            body(d)


def own_work(d, names, grid):
    d.indices += map(Index, names, grid)
    d.owner = d.indices[0]
    for index in d.indices[1:]:
        d.owner = d.owner.then(index)


def work(d):
    if d.theme in ("roles", "barriers"):
        extras(d, 0.3)
        d.write(roles.roles_in_turn if d.theme == "roles" else roles.roles_with_barriers)
        extras(d, 0.3)
    elif d.theme in FAVOURED:
        sequence(d, d.randint(2, 4))
    elif d.is_thin:
        d.kinds.add("thin_tiles")
        d.write(d.weighted({matmul: 6, stream: 2, attention: 1, chained: 1}))
        extras(d, 0.3)
    elif d.overlaps or d.chance(0.6 if d.friendly else 0.35):
        extras(d, 0.25)
        d.write(d.weighted({matmul: 0 if d.overlaps else 8, attention: 4, chained: 3}))
        sequence(d, d.weighted({0: 5, 1: 3, 2: 1}))
    elif d.chance(0.3):
        d.write(stream)
    else:
        sequence(d, d.randint(2, 5))
    statements.flush(d)
