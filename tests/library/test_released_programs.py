"""What an earlier release exported still loads, and the shipped ops keep the schemas that such programs name."""

from pathlib import Path

import torch
from released_model import Model, example

HERE = Path(__file__).parent


def test_a_program_that_the_first_release_exported_runs_and_trains():
    loaded, found = torch.export.load(HERE / "released_model.pt2").module(), []
    inputs = [tensor.requires_grad_() for tensor in example()]
    for model in (loaded, Model()):
        y = model(*inputs)
        found.append((y, torch.autograd.grad(y.sum(), inputs)))
    torch.testing.assert_close(*found)


def test_the_shipped_ops_keep_their_schemas():
    released = (HERE / "released_schemas.txt").read_text().splitlines()
    packets = [getattr(torch.ops.tile, schema.removeprefix("tile::").partition("(")[0]) for schema in released]
    for packet, text in zip(packets, released, strict=True):  # arguments may be added at the end, with defaults
        schema, (arguments, results) = packet.default._schema, text.split(") -> ")
        added = schema.arguments[len(torch._C.parse_schema(text).arguments) :]
        assert str(schema).startswith(arguments + (", " if added else ")")) and str(schema).endswith(f") -> {results}")
        assert all(argument.has_default_value() for argument in added)
    assert all(packet.overloads() == ["default"] for packet in packets)
