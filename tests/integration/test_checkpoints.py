"""Lightning checkpoints: `stop` overwrites none, and none holds anything private."""

import json
import os
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from isolation import isolated

import leakguard
from leakguard.model.finding import Finding, Site
from runs import Model, loader, trainer

GROWTH = {"host_heap": {"growth": "4 MiB"}}


def stop(folder, *callbacks):
    guard = leakguard.LeakGuard(action="stop", thresholds=GROWTH, checkpoint_dir=folder)
    trainer(guard, *callbacks, max_steps=100).fit(Model(leak=1), loader())
    return guard.checkpoint_path


@pytest.mark.parametrize("remote", [False, True])
@isolated
def test_runs_that_stop_at_one_step_each_keep_their_checkpoint(remote, tmp_path):
    files, folder = fsspec.core.url_to_fs(place := "memory://runs" if remote else str(tmp_path))
    for step in range(100):
        files.pipe(f"{folder}/leakguard-step={step}.ckpt", b"another run")
    assert stop(place).endswith("-v1.ckpt")
    contents = list(files.cat(files.ls(folder, detail=False)).values())
    assert (len(contents), contents.count(b"another run")) == (101, 100)


@isolated
def test_a_name_that_another_run_is_writing_to_is_taken(tmp_path):
    class Meanwhile(lightning.Callback):
        def on_save_checkpoint(self, *_):
            self.markers = [path.name for path in tmp_path.glob("*-v1.ckpt.saving")]

    for step in range(100):
        (tmp_path / f"leakguard-step={step}.ckpt.saving").touch()
    path = Path(stop(tmp_path, meanwhile := Meanwhile()))
    assert meanwhile.markers == [f"{path.name}.saving"]
    assert list(tmp_path.glob("*-v1*")) == [path]


class BySource(Model):
    def __init__(self):
        super().__init__()
        self.by_source = {"private-label": []}

    def training_step(self, batch, batch_idx):
        loss = self.run(batch, "train")
        self.by_source["private-label"].append(loss)  # A secret is in this line.
        return loss


@isolated
def test_a_checkpoint_has_no_key_source_or_folder_and_a_resumed_run_knows_the_bug(tmp_path):
    first, second = leakguard.LeakGuard(action="log"), leakguard.LeakGuard(action="log")
    fitter = trainer(first, max_steps=100)
    fitter.fit(BySource(), loader())
    fitter.save_checkpoint(path := tmp_path / "last.ckpt")
    private = ["private-label", "A secret", os.path.dirname(__file__)]
    assert all(text in repr(first.findings) for text in private)
    assert [text for text in private if text.encode() in path.read_bytes()] == []
    (saved,) = torch.load(path, weights_only=True)["callbacks"]["LeakGuard"]["findings"]
    assert (saved["holder"], saved["stored_at"]["file"]) == ("model.by_source[][]", "test_checkpoints.py")
    trainer(second, max_steps=200).fit(BySource(), loader(), ckpt_path=path)
    assert [(each.fingerprint, each.holder) for each in second.findings] == [
        (saved["fingerprint"], "model.by_source['private-label'][]")
    ]


def test_no_field_of_an_older_state_is_saved_again_with_private_text():
    text, site = "cache['private'][]", Site("/private/train.py", 3, "private()")
    texts = dict.fromkeys(("title", "holder", "scope", "fix"), text)
    old = Finding("a", "b", fingerprint="c", stored_at=site, created_at=site, notes=(text, "open /private/x"), **texts)
    guard = leakguard.LeakGuard()
    guard.load_state_dict({"version": 1, "steps": 5, "findings": [old.to_dict()]})
    assert guard.findings[0].to_dict() == old.to_dict()
    assert "private" not in json.dumps(guard.state_dict())
