"""On a device, custom backward functions and hooks run on a thread that has its own trace hook and node numbers."""

import functools
import itertools
import sys
import threading

import pytest
import torch
from devices import SimulatedGpu, on_simulated_gpu
from isolation import isolated
from torch import nn

import leakguard
from leakguard import torch_private
from leakguard.inspect.lines.tracer import Tracer
from leakguard.model.sample import KIB

pytestmark = pytest.mark.gpu


def padded(tensor, nodes):
    for _ in range(nodes):
        tensor = tensor + 1
    return tensor


@pytest.mark.parametrize(("forward_nodes", "backward_nodes"), [(0, 0), (30, 0), (0, 20), (10, 8)])
@pytest.mark.parametrize("holder", ["layer.host_gradient", "layer.kept[]"])
@isolated
def test_a_store_inside_backward_gets_its_line_and_its_device(holder, forward_nodes, backward_nodes):
    class Offloaded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs, weight)
            return inputs @ weight

        @staticmethod
        def backward(ctx, upstream):
            inputs, weight = ctx.saved_tensors
            with torch.enable_grad():
                gradient = padded(upstream @ weight.T, backward_nodes)
                if holder == "layer.kept[]":
                    layer.kept.append(gradient.sum())
                else:
                    layer.host_gradient += gradient.cpu()
            return None, inputs.T @ upstream

    layer = nn.Linear(128, 128, device="cuda")
    layer.host_gradient, layer.kept = torch.zeros(128, 128), []
    with leakguard.watch() as guard:
        for _ in range(400):
            output = Offloaded.apply(torch.randn(128, 128, device="cuda"), layer.weight)
            padded(output, forward_nodes).square().mean().backward()
            guard.step()
    (finding,) = guard.findings
    assert finding.holder == holder
    assert finding.stored_at.text.startswith(holder.removesuffix("[]"))
    assert finding.growth["cuda:0"] == pytest.approx(64 * KIB, rel=0.1)


@isolated
def test_a_store_inside_a_hook_gets_its_line():
    layer, kept = nn.Linear(128, 128, device="cuda"), []

    def hook(gradient):
        alias = kept  # Only a trace can tell that the next line stores into `kept`.
        alias.append(gradient.clone())

    layer.weight.register_hook(hook)
    with leakguard.watch() as guard:
        for _ in range(200):
            layer(torch.randn(8, 128, device="cuda")).sum().backward()
            guard.step()
    (finding,) = guard.findings
    assert finding.stored_at.text == "alias.append(gradient.clone())"
    assert finding.growth["cuda:0"] == pytest.approx(64 * KIB, rel=0.1)


def trace_function_of_the_backward_thread():
    """The hook is made of C functions, since a Python call would let a trace function take itself off first."""
    seen, leaf = [], torch.ones(4, device="cuda", requires_grad=True)
    reads = map(seen.append, itertools.starmap(sys.gettrace, [()]))
    leaf.register_hook(functools.partial(next, reads))
    leaf.sum().backward()
    (function,) = seen
    return function


@on_simulated_gpu
@isolated
def test_a_trace_leaves_nothing_on_backwards_thread_and_costs_the_device_nothing():
    gpu, leaf, seen = SimulatedGpu(count=2), torch.ones(4, device="cuda", requires_grad=True), []
    leaf.register_hook(lambda _: seen.append(threading.get_ident()))

    def state():
        return torch.cuda.memory_stats(), gpu.synchronisations(), gpu.contexts(), torch_private.nodes_created()

    with leakguard.watch():
        leaf.sum().backward()
        tracer, before = Tracer(lambda line: None), state()
        assert tracer.start()
        tracer.stop()
        assert state() == before
    assert len(seen) == 1 and seen[0] != threading.get_ident()
    assert trace_function_of_the_backward_thread() is None
