from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tile_dsl.ir.errors import Location

def set_precompiling(value: bool, /) -> None: ...
def check_room(ordinal: int, stream: int, name: str, blocks: int, location: Location | None, /) -> None: ...
def report_launches(
    listener: Callable[[Launched | None, list[torch.Tensor], list[torch.Tensor]], None] | None, /
) -> None: ...
def key_maker(switches: tuple[Callable[[], object], ...], /) -> Callable[..., bytes | None]: ...
def tape(
    arguments: int,
    allocator: Callable[..., torch.Tensor],
    allocations: list[Any],
    steps: list[tuple[Launched, list[tuple[int, int]]]],
    results: Any,
    /,
) -> Callable[..., Any]: ...

class Launched: ...

class HostLibrary:
    def __init__(self, path: str, /) -> None: ...

class CudaModule:
    def __init__(self, image: bytes, ordinal: int, /) -> None: ...

class Build: ...

class HostBuild(Build):
    def __init__(
        self,
        library: HostLibrary,
        kernels: Sequence[Mapping[str, Any]],
        has_gpu_limits: bool,
        report_fault: Callable[[bytes, bytes, int, int], None],
        /,
    ) -> None: ...

class CudaBuild(Build):
    def __init__(
        self,
        module: CudaModule,
        kernels: Sequence[Mapping[str, Any]],
        current_stream: Callable[[int], int],
        location: Location | None,
        /,
    ) -> None: ...

class PythonBuild(Build):
    def __init__(self, kernels: Sequence[Mapping[str, Any]], run: Callable[[str, int, list[Any]], None], /) -> None: ...

class Launcher:
    def __init__(self, signature: Mapping[str, Any], place: Callable[[torch.Tensor | None, int], Any], /) -> None: ...
    def __call__(self, *arguments: Any) -> list[torch.Tensor]: ...
