"""What release 1 offered and stored goes on working. The files in `stored/release1/` are its own, and never change."""

import json
import os
from pathlib import Path

import lightning
import pytest
import torch
from command import fresh, report
from isolation import isolated

import leakguard
from leakguard.cli import main
from runs import QUIET, block, events, loader

STORED = Path(__file__).parents[1] / "stored" / "release1"
OFFERED = {key: set(names) for key, names in json.loads((STORED / "offered.json").read_text()).items()}


class Module(lightning.LightningModule):
    """The names of this class, its attributes and `observe` are part of the fingerprints."""

    def __init__(self):
        super().__init__()
        self.net, self.total, self.maps = torch.nn.Linear(8, 1), 0, {}

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).square().mean()
        self.total = self.total + loss
        self.maps[self.global_step] = block(1 / 16)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def observe():
    history, layer, model = [], torch.nn.Linear(4, 4), torch.nn.Linear(64, 64)
    with leakguard.watch(action="log") as guard:
        for _ in range(300):
            history.append(model(torch.randn(8, 64)).square().mean())
            history[-1].backward()
            layer.register_forward_hook(lambda *_: None)
            guard.step()
    return guard.findings


@isolated
def test_fingerprints_finding_fields_and_tags_are_kept(tmp_path):
    os.chdir(tmp_path)
    guard, logger = leakguard.LeakGuard(action="log"), lightning.pytorch.loggers.TensorBoardLogger(tmp_path)
    lightning.Trainer(max_steps=500, callbacks=[guard], **QUIET | {"logger": logger}).fit(Module(), loader(100))
    assert {finding.fingerprint for finding in guard.findings + observe()} >= OFFERED["fingerprints"]
    assert set(guard.findings[0].to_dict()) >= OFFERED["finding keys"]
    assert set(events(logger.log_dir).Tags()["scalars"]) >= OFFERED["tags"]


def test_exports_and_settings_are_kept():
    assert {name for name in leakguard.__all__ if getattr(leakguard, name)} >= OFFERED["exports"]
    assert set(leakguard.Config.model_fields) >= OFFERED["settings"]


def test_flags_are_kept(tmp_path):
    helps = [fresh(tmp_path, name, "-h").stdout for name in ("run", "report", "check")]
    assert {word for text in helps for word in text.split()} >= OFFERED["flags"]


def test_checkpoint_state_opens_whole():
    state, guard = json.loads((STORED / "state.json").read_text()), leakguard.LeakGuard()
    guard.load_state_dict(state)
    assert len(guard.findings) == 2
    for old, new in zip(state["findings"], guard.findings, strict=True):
        assert old.items() <= json.loads(json.dumps(new.to_dict())).items()


def test_the_run_record_opens_whole():
    lines = [json.loads(line) for line in (STORED / "record.jsonl").read_text().splitlines()]
    (record,) = report(STORED, "record.jsonl")["records"]
    fingerprints = {line["finding"]["fingerprint"] for line in lines if "finding" in line}
    assert (len(record["samples"]), record["damaged_lines"]) == (sum("sample" in line for line in lines), 0)
    assert fingerprints and fingerprints == {finding["fingerprint"] for finding in record["findings"]}


@pytest.mark.parametrize("name", ["ci", "default", "lightning_cli", "long_run"])
def test_its_configs_open(name):
    assert main(["check", str(STORED / f"{name}.yaml")]) == 0
