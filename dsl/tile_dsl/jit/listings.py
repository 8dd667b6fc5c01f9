"""TileLang's ways to print a kernel's generated code, and to write it to a file."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from tile_dsl.frontend.missing import Unavailable


class Listings:
    # One launcher serves every kernel, so none has host code or a library of its own.
    get_host_source = Unavailable("a kernel's `get_host_source`")
    export_library = Unavailable("a kernel's `export_library`")

    get_kernel_source: Callable[..., str]
    get_assembly: Callable[..., str]

    @property
    def kernel_source(self) -> str:
        """`get_kernel_source()`."""
        return self.get_kernel_source()

    def show_source(self, which: str = "kernel") -> None:
        """Prints the generated source."""
        print(self.kernel_source if which == "kernel" else self.get_host_source())

    def print_source_code(self, which: str = "kernel", file: str | None = None) -> None:
        """`show_source`, or with a `file`, `export_sources`."""
        return self.show_source(which) if file is None else self.export_sources(file)

    def show_ptx(self) -> None:
        """Prints the PTX."""
        print(self.get_assembly("ptx"))

    def show_sass(self) -> None:
        """Prints the SASS."""
        print(self.get_assembly("sass"))

    def export_sources(self, kernel_path: str | PathLike[str], host_path: str | None = None) -> None:
        """Writes the generated source."""
        _write(kernel_path, self.kernel_source if host_path is None else self.get_host_source())

    def export_ptx(self, path: str | PathLike[str]) -> None:
        """Writes the PTX."""
        _write(path, self.get_assembly("ptx"))

    def export_sass(self, path: str | PathLike[str]) -> None:
        """Writes the SASS."""
        _write(path, self.get_assembly("sass"))


def _write(path: str | PathLike[str], text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
