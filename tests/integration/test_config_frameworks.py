"""Hydra and LightningCLI build the guard from their own configs, and it then guards the run."""

import contextlib
import io
import sys
from pathlib import Path

import hydra
import pytest
from drawn import Model, curves, keep_loss, loader, loop, trainer
from isolation import isolated
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import leakguard
from leakguard.config import Share, load_config
from leakguard.model.sample import MIB

CONFIGS = Path(__file__).parents[2] / "configs"
SETTINGS = (
    "action: raise, thresholds: {host_rss: {growth: 2 GiB, limit: 90%}}, ignore: [model.cache], mitigations: [gc]"
)
EXPECTED = load_config(OmegaConf.create(f"{{{SETTINGS}}}"))


@pytest.mark.parametrize("convert", ["none", "all"])
@isolated
def test_hydra_builds_the_callback(convert, tmp_path):
    node = OmegaConf.create(f"{{_target_: leakguard.LeakGuard, _convert_: {convert}, {SETTINGS}}}")
    guard = hydra.utils.instantiate(node)
    assert guard.config == EXPECTED
    with pytest.raises(leakguard.LeakError, match=r"model\.kept"):
        trainer(tmp_path, guard).fit(Model(keep_loss), loader(200))


@isolated
def test_hydra_builds_a_watch(tmp_path):
    node = OmegaConf.create({"_target_": "leakguard.watch", "config": f"{CONFIGS}/ci.yaml", "log_dir": str(tmp_path)})
    with hydra.utils.instantiate(node) as guard:
        loop(Model(), 20, guard)
    assert guard.config.action == "raise"
    assert list(curves(tmp_path)["leakguard/host_rss_mib"]) == [10, 20]


class Leaky(Model):
    def __init__(self):
        super().__init__(keep_loss)

    def train_dataloader(self):
        return loader(100)


def command_line(folder, *arguments):
    """Returns the guard of the finished fit."""
    del sys.argv[1:]
    usual = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", f"--trainer.default_root_dir={folder}"]
    cli = LightningCLI(Leaky, args=["fit", *map(str, arguments), *usual, "--trainer.enable_progress_bar=false"])
    return next(each for each in cli.trainer.callbacks if isinstance(each, leakguard.LeakGuard))


@isolated
def test_the_shipped_lightning_cli_config_works_and_so_does_the_copy_that_lightning_saves(tmp_path):
    path, saved = CONFIGS / "lightning_cli.yaml", tmp_path / "lightning_logs/version_0/config.yaml"
    with pytest.warns(leakguard.LeakWarning, match=r"model\.kept"):
        guard = command_line(tmp_path, "--config", path)
    assert guard.config.thresholds["host_rss"].limit == Share(0.9)
    assert guard.config.thresholds["device_allocated"].per_step == MIB
    assert guard.config == load_config(path) == load_config(saved) == command_line(tmp_path, "--config", saved).config


@isolated
def test_lightning_cli_takes_a_preset_and_settings_from_the_command_line(tmp_path):
    preset = CONFIGS / "ci.yaml"
    arguments = ("+=leakguard.LeakGuard", f".config={preset}", ".action=log", ".ignore=[model.kept]")
    guard = command_line(tmp_path, *(f"--trainer.callbacks{each}" for each in arguments))
    assert guard.config == load_config(preset, action="log", ignore=["model.kept"])
    assert guard.findings == []


@pytest.mark.parametrize(("typed", "hint"), [("action: rase", "'raise'"), ("warmup_step: 5", "warmup_step")])
@isolated
def test_a_mistake_in_a_lightning_cli_config_is_named(typed, hint, tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text(f"trainer: {{callbacks: [{{class_path: leakguard.LeakGuard, init_args: {{{typed}}}}}]}}")
    with contextlib.redirect_stderr(io.StringIO()) as output, pytest.raises((SystemExit, ValueError)) as error:
        command_line(tmp_path, "--config", path)
    assert hint in f"{error.value}{output.getvalue()}"
