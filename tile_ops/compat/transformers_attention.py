"""The private names of transformers that its attention needs. `tests/models/test_model_sinks.py` holds it to each."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.modules import module as every_module
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils import output_capturing


def _sdpa_ignores_caps() -> bool:
    """Later versions refuse a soft cap."""
    try:
        sdpa_attention_forward(torch.nn.Module(), *[torch.ones(1, 1, 1, 1, device="cpu")] * 3, None, softcap=1.0)
    except ValueError:
        return False
    return True


SDPA_IGNORES_CAPS = _sdpa_ignores_caps()


def are_weights_watched(module: Any) -> bool:
    """Whether a hook may read what an attention module returns. transformers leaves its own hooks there for good."""
    if every_module._global_forward_hooks or module._backward_hooks or "forward" in module.__dict__:
        return True
    hooks = module._forward_hooks.values()
    if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
        return True
    return len(hooks) > 0 and any("attentions" in key for key in output_capturing._active_collector.get() or ())
