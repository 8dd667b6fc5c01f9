"""Which ways of writing a layer are recognised. `accelerate` and the compile back end share the norm's pattern."""

import pytest
import torch
import torch.nn.functional as F
from tiny_models import WIDTH, assert_near, counting_operators
from torch import nn

import tile_ops
from tile_ops.compiler import rewrite

CALLS = []


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.weight = 0.1, nn.Parameter(torch.randn(WIDTH))
        self.first, self.second, self.act = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU()

    def normal(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class WithMethods(Layer):
    def forward(self, x):
        wide = x.to(dtype=torch.float32)
        return self.weight * (torch.mean(wide**2, dim=-1, keepdim=True) + self.eps).rsqrt().mul(wide).type_as(x)


class CastsTwice(Layer):
    def forward(self, x):
        return self.weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class RoundsToHalf(Layer):
    def forward(self, x):
        return self.weight * self.normal(x.float()).to(torch.float16)


class AddsTwo(Layer):
    def forward(self, x):
        return (self.normal(x.float()) * (2.0 + self.weight.float())).type_as(x)


class Records(Layer):
    def forward(self, x):
        _ = CALLS.append(x)
        return self.act(self.first(x))


class Branches(Layer):
    def forward(self, x):
        return self.act(self.first(x)) if self.training else x


class CallsTwice(Layer):
    def forward(self, x):
        hidden = self.first(x)
        hidden = self.first(x)
        return self.act(hidden)


class GatesAnotherInput(Layer):
    def forward(self, x):
        return self.second(F.silu(self.first(x)) * self.second(self.act(x)))


@pytest.mark.parametrize("route", ["accelerate", "compile"])
def test_both_routes_know_a_norm_however_its_operations_are_written(route):
    layer, x = WithMethods(), torch.randn(2, 12, WIDTH)
    wanted = layer(x)
    if route == "compile":
        layer = torch.compile(layer, backend=lambda graph, _: (rewrite(graph), graph)[1], fullgraph=True)
        layer(x)
    else:
        tile_ops.accelerate(layer)
    with counting_operators() as counts:
        assert_near(layer(x), wanted)
    assert counts["tile::rms_norm"] == 1


def test_a_cast_that_is_written_twice_is_one_value():
    assert tile_ops.report(tile_ops.accelerate(CastsTwice())).replaced[""] == "tile.rms_norm"


@pytest.mark.parametrize("kind", [RoundsToHalf, AddsTwo, Records, Branches, CallsTwice, GatesAnotherInput])
def test_a_near_miss_is_left_and_is_not_run(kind):
    assert type(tile_ops.accelerate(kind())) is kind and not CALLS
