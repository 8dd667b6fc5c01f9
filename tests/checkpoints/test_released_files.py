"""What release 0.1.0 stored still opens. The files must never be regenerated: users have files like them."""

from pathlib import Path

import pytest
import torch

import tile_ops
from tile_ops.models.swapping import Swapped

STORED = Path(__file__).with_name("version_1")


def stored(name):
    """A model that was accelerated and pickled whole, an input, its output, and the names that were replaced."""
    return torch.load(STORED / "models.pt", weights_only=False)[name].values()


def result(model, given):
    with torch.no_grad():
        output = model(given)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("name", ["torch", "llama", "gpt2"])
def test_a_pickled_model_runs_accelerated_and_can_be_restored(name):
    model, given, output, replaced = stored(name)
    torch.testing.assert_close(result(model, given), output)
    assert set(tile_ops.report(model).replaced) >= set(replaced)
    torch.testing.assert_close(result(tile_ops.restore(model), given), output)
    assert not any(isinstance(module, Swapped) for module in model.modules())


def test_a_saved_quantised_model_loads():
    _, given, output, _ = stored("llama")
    torch.testing.assert_close(result(tile_ops.load_quantized(STORED / "llama"), given), output)
