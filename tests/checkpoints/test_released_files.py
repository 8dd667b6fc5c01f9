"""What release 0.1.0 stored still opens. The files must never be regenerated: users have files like them."""

import pickle
from pathlib import Path

import pytest
import torch

import tile_ops
from tile_ops.models.swapping import Swapped

STORED = Path(__file__).with_name("version_1")
MIXINS = ["attention.Attention", "fusing.GatedMLP", "head.Head", "language_model.LanguageModel"]
MIXINS += ["layers.Conv1D", "layers.WrittenRMSNorm"]


@torch.no_grad()
def test_a_model_that_was_pickled_whole_runs_accelerated_and_can_be_restored():
    model, x, output, replaced = torch.load(STORED / "model.pt", weights_only=False)
    torch.testing.assert_close(model(x), output)
    assert set(tile_ops.report(model).replaced) >= set(replaced)
    torch.testing.assert_close(tile_ops.restore(model)(x), output)
    assert not any(isinstance(module, Swapped) for module in model.modules())


@pytest.mark.parametrize("name", MIXINS)
def test_the_mixins_in_pickled_models_of_transformers_are_found(name):
    """No such pickle is stored: it opens only with the release of transformers, and the extras, that wrote it."""
    module, mixin = name.split(".")
    found = pickle.loads(f"ctile_ops.models.{module}\n{mixin}\n.".encode())
    assert issubclass(found, Swapped) and found.__name__ == mixin


@torch.no_grad()
def test_a_saved_quantised_model_loads():
    tokens, logits = torch.load(STORED / "llama_logits.pt")
    torch.testing.assert_close(tile_ops.load_quantized(STORED / "llama")(tokens).logits, logits)
