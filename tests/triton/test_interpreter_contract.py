"""Triton still has the private names that its interpreter is reached through."""

import pytest


@pytest.mark.backends("triton")
def test_each_replaced_name_exists_and_is_restored(backend):
    import triton.language as tl

    from tile_dsl.compat.triton_interpreter import interpreting, replacements

    load = tl.load
    with interpreting(load=lambda own: None):
        assert tl.load is None
    assert tl.load is load
    assert [name for owner, name, _ in replacements() if not hasattr(owner, name)] == ["__index__"]  # ours to add
