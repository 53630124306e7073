"""Recycled memory is never shared, and doesn't pile up."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dab_mm.ops.cpu import memory

LIKE, MEGABYTE = torch.zeros(0), 2**18  # in floats


def idle_megabytes():
    return sum(map(len, memory._idle.values())) / 2**20


@given(st.lists(st.tuples(st.integers(2, 9), st.integers(0, 3)), max_size=20))
def test_memory_that_any_view_still_holds_is_not_given_out(requests):
    held = {}
    for number, (size, slot) in enumerate(requests):
        held[slot] = number, memory.empty(LIKE, size, MEGABYTE).fill_(number)[0, ::1000]
        assert all((view == value).all() for value, view in held.values())


def test_memory_is_reused_and_what_goes_unused_is_released():
    memory._idle.clear()
    address = memory.empty(LIKE, 50, MEGABYTE).data_ptr()
    assert memory.empty(LIKE, 40, MEGABYTE).data_ptr() == address
    for size in range(50, 200, 5):
        memory.empty(LIKE, size, MEGABYTE)
    assert idle_megabytes() < 230
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_KEPT_FOR", 5)
        for _ in range(7):
            memory.empty(LIKE, 2, MEGABYTE)
    assert idle_megabytes() < 3
