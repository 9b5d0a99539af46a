"""A device tensor is booked at what it really takes, on the device and on the host."""

import pytest
import torch
from isolation import isolated

from leakguard.inspect.heap import sizes
from leakguard.inspect.heap.layout import Layouts
from leakguard.probes.heap import HeapProbe

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("length", "booked"), [(0, 0), (1, 512), (128, 512), (129, 1024)])
@isolated
def test_a_tensor_takes_whole_blocks_and_shows_all_of_them(length, booked):
    (block,) = sizes.blocks(tensor := torch.empty(length, device="cuda"))
    assert block.size == block.used == booked == torch.cuda.memory_allocated(tensor.device)


@isolated
def test_a_view_shows_less_than_its_base_and_the_host_is_not_rounded():
    (view,), (on_host,) = sizes.blocks(torch.empty(1024, device="cuda")[0]), sizes.blocks(torch.empty(1))
    assert (view.size, view.used, on_host.size) == (4096, 512, 4)


@isolated
def test_the_host_cost_of_a_device_tensor_is_near_the_measured_one():
    heap, first = HeapProbe(), torch.empty(1, device="cuda")
    before = heap.in_use()
    kept = [torch.empty(1, device="cuda") for _ in range(20_000)]
    measured = (heap.in_use() - before) / len(kept) + first.__sizeof__()
    assert sizes.own_bytes(first, Layouts().of(first)) == pytest.approx(measured, rel=0.25)
