"""The classes of `tilelang.jit` that programs name in annotations, test for, or patch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import GenericAlias
from typing import Any

from tile_dsl.frontend.missing import Unavailable
from tile_dsl.jit.eager import EagerKernel
from tile_dsl.jit.factory import KernelFactory
from tile_dsl.jit.kernel import JITKernel


class JITImpl(ABC):
    """What `jit` returns, in either style. Ours do not inherit from it, so a patch of it does not reach them."""

    __class_getitem__: Any = classmethod(GenericAlias)

    @abstractmethod
    def compile(self, *arguments: Any, **keywords: Any) -> JITKernel: ...

    @abstractmethod
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...


class BaseKernelAdapter:
    """Projects mend this method of TileLang's as they are imported. Our kernels have no adapter."""

    _legalize_result_idx = Unavailable("BaseKernelAdapter")


JITImpl.register(EagerKernel)
JITImpl.register(KernelFactory)
