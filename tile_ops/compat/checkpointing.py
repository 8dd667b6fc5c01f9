"""Makes a checkpoint's recomputation take the path that its forward pass took.

Non-reentrant checkpointing pairs the tensors that the two save by their order, and a fused layer saves other tensors
than its parts. `tests/models/test_contracts.py` holds torch to these private names.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

Answer = TypeVar("Answer")

_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def as_in_forward(question: Any, answer: Answer) -> Answer:
    """`answer`; but in a recomputation, the answers that this question got in the forward pass, in turn."""
    if not is_grad_enabled() or is_compiling() or (hooks := _top_hooks(True)) is None:
        return answer
    # Only the innermost hooks get what is saved. Each pass makes its own.
    pack: Any = hooks[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return answer
    if not hasattr(pack, "_tile_answers"):
        _attach_answers(pack)
    if pack._tile_recomputes:
        return next(pack._tile_answers[question], answer)
    pack._tile_answers[question].append(answer)
    return answer


def _attach_answers(pack: Any) -> None:
    """A forward pass gets lists, which the checkpoint's frame keeps. A recomputation gets iterators over them."""
    function = inspect.unwrap(pack)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    pack._tile_recomputes = "target_frame_ref" in cells
    if pack._tile_recomputes:
        recorded = getattr(cells["target_frame_ref"].cell_contents(), "_tile_answers", {})
        pack._tile_answers = defaultdict(lambda: iter(()), {key: iter(each) for key, each in recorded.items()})
    else:
        pack._tile_answers = defaultdict(list)
        if "frame" in cells:  # a later torch may name it otherwise, and must still train
            cells["frame"].cell_contents._tile_answers = pack._tile_answers
