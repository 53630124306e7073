"""Recycled memory is never shared, and doesn't pile up."""

import subprocess
import sys
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dab_mm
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
    dab_mm.empty_cache()
    address = memory.empty(LIKE, 50, MEGABYTE).data_ptr()
    assert memory.empty(LIKE, 40, MEGABYTE).data_ptr() == address
    for size in range(50, 200, 5):
        memory.empty(LIKE, size, MEGABYTE)
    assert idle_megabytes() < 230
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_MAX_IDLE_REQUESTS", 5)
        for _ in range(7):
            memory.empty(LIKE, 2, MEGABYTE)
    assert idle_megabytes() < 3


def test_empty_cache_releases_idle_memory_and_leaves_tensors_alone():
    kept = memory.empty(LIKE, 3, MEGABYTE).fill_(1)
    memory.empty(LIKE, 3, MEGABYTE)
    blocks = [weakref.ref(block) for block in memory._idle.values()]
    dab_mm.empty_cache()
    assert blocks and not any(block() is not None for block in blocks)
    memory.empty(LIKE, 3, MEGABYTE).fill_(2)
    assert (kept == 1).all()


HOLD_MEMORY_UNTIL_EXIT = """
import atexit, os, sys

@atexit.register  # first, so that it runs after the handlers of all imports
def check():
    others = [allocate(0) for _ in range(8)]
    print([torch.as_tensor(holder, dtype=torch.float32)[0].item() for holder in holders])

import torch
import dab_mm
from dab_mm.ops.cpu import memory

def allocate(value):
    return memory.empty(torch.zeros(0), 2**19).fill_(value)

torch.set_num_threads(1)
holders = [allocate(1), allocate(2)[5::7], allocate(3).numpy()[1:], allocate(4).storage()]
dab_mm.empty_cache()
assert "numba" not in sys.modules
if os.fork():
    os.wait()
"""


def test_memory_in_use_at_exit_is_not_given_out_in_a_process_or_its_fork():
    command = [sys.executable, "-c", HOLD_MEMORY_UNTIL_EXIT]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[1.0, 2.0, 3.0, 4.0]"] * 2
