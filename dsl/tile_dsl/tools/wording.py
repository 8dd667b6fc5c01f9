"""Counts, sizes and shapes as the tools print them."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count != 1 else ''}"


def in_bytes(count: float) -> str:
    power = min(3, max(0, int(count).bit_length() - 1) // 10)
    return f"{round(count / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def by(sizes: Iterable[int | str]) -> str:
    return "x".join(map(str, sizes)) or "1"


def rounded(value: float, digits: int) -> str:
    """To so many significant digits, with no exponent for a large value."""
    return f"{float(f'{value:.{digits}g}'):.15g}"
