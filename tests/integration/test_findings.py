"""What a run with leaks is told, at default settings."""

import gc
import json
import logging
import warnings

import pytest
import torch
from isolation import isolated
from torch import nn

import leakguard


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        self.encoder.cache = []
        self.running_loss = 0.0


def train(model, steps=200, chain=False, hoard=False, **settings):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with leakguard.watch(**{"action": "log", **settings}) as guard:
        for _ in range(steps):
            hidden = model.encoder(torch.randn(256, 64))
            loss = hidden.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if chain:
                model.running_loss += loss
            if hoard:
                model.encoder.cache.append(hidden.detach())
            guard.step()
    return guard.findings


@isolated
def test_two_bugs_give_two_findings():
    findings = {finding.holder: finding for finding in train(Model(), chain=True, hoard=True)}
    assert {holder: (f.cause, f.stored_at.text) for holder, f in findings.items()} == {
        "model.running_loss": ("graph-chain", "model.running_loss += loss"),
        "model.encoder.cache[]": ("tensor-hoard", "model.encoder.cache.append(hidden.detach())"),
    }
    assert findings["model.encoder.cache[]"].bytes_per_step == pytest.approx(256 * 64 * 4, rel=0.05)


@isolated
def test_the_nodes_of_a_graph_too_large_to_walk_are_estimated():
    model = Model()
    model.encoder.extend(nn.Tanh() for _ in range(700))
    (finding,) = train(model, steps=80, chain=True)
    assert finding.nodes_per_step == pytest.approx(707, rel=0.05)


@isolated
def test_the_message_has_the_holder_the_line_the_growth_and_the_fix():
    (finding,) = train(Model(), chain=True)
    rows = str(finding).splitlines()
    assert rows[0].startswith("LeakGuard: one autograd graph keeps growing (step ")
    assert [row.split()[0] for row in rows[1:]] == ["held", "stored", "growth", "fix"]
    assert f"test_findings.py:{finding.stored_at.line}   model.running_loss += loss" in rows[2]
    assert "detach()" in finding.fix
    assert leakguard.Finding.from_dict(json.loads(json.dumps(finding.to_dict()))) == finding


@pytest.mark.parametrize("pattern", ["model.encoder.cache", "model.encoder.cache[]", "model.encoder", "*.cache"])
@isolated
def test_ignore_silences_one_holder_and_not_the_other(pattern):
    findings = train(Model(), chain=True, hoard=True, ignore=[pattern])
    assert [finding.holder for finding in findings] == ["model.running_loss"]


@isolated
def test_a_fingerprint_is_the_same_in_another_run_and_can_be_ignored():
    (first,) = train(Model(), chain=True)
    (second,) = train(Model(), steps=120, chain=True, warmup_steps=5)
    assert first.fingerprint == second.fingerprint
    assert train(Model(), chain=True, ignore=[first.fingerprint]) == []


@isolated
def test_each_bug_warns_once_and_the_run_ends_with_a_summary():
    logged = []
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("leakguard").addHandler(handler)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        train(Model(), steps=400, chain=True, hoard=True, action="warn")
    assert [each.category for each in warned] == [leakguard.LeakWarning] * 2
    assert "2 findings" in logged[-1]
    assert "model.running_loss" in logged[-1] and "model.encoder.cache[]" in logged[-1]


@isolated
def test_diagnosis_leaves_no_reference_to_what_it_saw():
    from leakguard.inspect import inspector

    inspector.gc = type("NoCollections", (), {"collect": staticmethod(lambda *_: 0)})
    model = Model()
    model.capacity = 10**6  # a bound to look up, which takes the search through the user's objects once more
    train(model, steps=2)
    gc.collect()
    gc.disable()
    train(model, chain=True, hoard=True, thresholds={"host_heap": {"growth": "4 MiB"}}, auto_detect=True)
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    kept = [each for each in gc.get_referents(*gc.garbage) if each is model or each is model.encoder.cache]
    assert kept == []
