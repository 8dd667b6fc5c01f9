"""The type that kernels give to a tensor which may be a view."""

import tile_dsl.language as T


def strided(name, shape, dtype, last_stride=1):
    """The type of a tensor with any outer strides. A `last_stride` of None leaves that one free too."""
    strides = [T.dynamic(f"{name}_stride_{axis}", dtype="int64") for axis in list(range(len(shape)))]
    return T.StridedTensor(shape, (*strides[:-1], last_stride or strides[-1]), dtype)
