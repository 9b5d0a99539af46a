"""A guarded run computes what an unguarded one does, also while the guard looks for a leak."""

import contextlib
import random
import threading

import numpy as np
import pytest
import torch
from drawn import Model, keep_loss, loader, loop, trainer
from isolation import isolated

import leakguard
from leakguard.probes.heap import HeapProbe


class Noisy(Model):
    """Draws on every generator, and has buffers and optimiser state."""

    def __init__(self, habit):
        super().__init__(habit)
        self.net.extend([torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)])

    def training_step(self, batch, batch_idx):
        return super().training_step(batch * random.random() + np.random.rand(), batch_idx)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(style, model, steps, folder, guarded):
    """Returns the findings."""
    if style == "lightning":
        guard = leakguard.LeakGuard(action="log", enabled=guarded)
        trainer(folder, *[guard] * guarded).fit(model, loader(steps, shuffle=True))
        return guard.findings
    with leakguard.watch(log_dir=folder, action="log") if guarded else contextlib.nullcontext() as guard:
        loop(model, steps, guard)
    return guard.findings if guarded else []


@pytest.mark.parametrize("style", ["loop", "lightning"])
@pytest.mark.parametrize("habit", [None, keep_loss])
@isolated
def test_weights_and_random_state_are_bit_identical(style, habit, tmp_path):
    outcomes = []
    for guarded in (False, True):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = Noisy(habit)
        findings = train(style, model, 150, tmp_path, guarded)
        tensors = [*model.state_dict().values(), torch.get_rng_state()]
        outcomes.append(([each.numpy().tobytes() for each in tensors], random.getstate(), np.random.bytes(64)))
    assert outcomes[0] == outcomes[1]
    assert [finding.stored_at.text for finding in findings] == ["model.kept.append(loss)"] * bool(habit)


def compile_network(model, backend):
    model.net = torch.compile(model.net, backend=backend)


def compile_training_step(model, backend):
    model.training_step = torch.compile(model.training_step, backend=backend, dynamic=True)


@torch.compiler.disable
def keep_loss_outside_the_graph(model, loss):
    model.kept.append(loss)


def frames_and_graphs(work):
    """What Dynamo converts and what it hands to the backend, during `work(backend)`."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    result = work(backend)
    return (torch._dynamo.utils.counters["frames"]["total"], graphs), result


@pytest.mark.parametrize(
    ("style", "compile_part"),
    [("loop", compile_network), ("lightning", compile_network), ("loop", compile_training_step)],
)
@isolated
def test_nothing_more_is_compiled_while_a_leak_is_diagnosed(style, compile_part, tmp_path):
    def work(backend, guarded):
        model = Model(keep_loss_outside_the_graph)
        compile_part(model, backend)
        return train(style, model, 150, tmp_path, guarded)

    bare, _ = frames_and_graphs(lambda backend: work(backend, False))
    guarded, findings = frames_and_graphs(lambda backend: work(backend, True))
    assert bare[1] and guarded == bare
    assert [finding.cause for finding in findings] == ["graph-retained"]


@isolated
def test_nothing_more_is_compiled_where_backward_is_inside_the_compiled_function():
    def work(backend, enabled):
        model, kept = Model(), []

        @torch.compile(backend=backend)
        def step(batch):
            loss = model.net(batch).square().mean()
            loss.backward()
            return loss

        with leakguard.watch(action="log", enabled=enabled) as guard:
            for _ in range(150):
                kept.append(step(torch.randn(4, 8)))
                guard.step()
        return guard.findings

    bare, _ = frames_and_graphs(lambda backend: work(backend, False))
    guarded, findings = frames_and_graphs(lambda backend: work(backend, True))
    assert bare[1] and guarded[1] == bare[1]
    assert guarded[0] <= bare[0]  # unguarded, Dynamo also looks at the frames inside backward
    assert [finding.holder for finding in findings] == ["kept[]"]


@isolated
def test_a_guarded_chain_of_150_000_steps_is_freed_on_a_small_stack():
    weight, total = torch.ones(1, requires_grad=True), torch.zeros(1)
    with leakguard.watch(action="log") as guard:
        for step in range(150_000):
            loss = weight + 1
            if step % 5 == 0:  # backward is most of this test's time
                loss.backward()
            total = total + loss
            guard.step()
    assert [(finding.cause, finding.holder) for finding in guard.findings] == [("graph-chain", "total")]
    heap, last_reference = HeapProbe(), [total]
    del total, loss
    before = heap.in_use()
    threading.stack_size(2**20)  # an overflow kills the process, which fails the test
    thread = threading.Thread(target=last_reference.clear)
    thread.start()
    thread.join()
    assert not heap.exact or before - heap.in_use() > 150_000 * 200
