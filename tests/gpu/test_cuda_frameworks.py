"""Lightning's distributed strategies and the Hugging Face Trainer on CUDA, each with one rank."""

import os
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.distributed as dist
from drawn import told, trainer
from isolation import isolated
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import leakguard
from leakguard.integrations import lightning_trainer
from leakguard.integrations.sharding import saved_bytes
from leakguard.model.sample import MIB

pytestmark = pytest.mark.gpu
STEPS = 200
each_strategy = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


class Model(lightning.LightningModule):
    def __init__(self, leaks):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512))
        self.leaks, self.outputs, self.batches = leaks, [], 0

    def training_step(self, batch, batch_idx):
        self.batches += 1
        output = self.net(batch.expand(512, -1))
        if self.leaks:
            self.outputs.append(output.detach())
        loss = output.square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(strategy, model, folder, **settings):
    guard = leakguard.LeakGuard(**settings)
    strategy = FSDPStrategy(auto_wrap_policy={nn.Linear}) if strategy == "fsdp" else strategy
    batches = torch.utils.data.DataLoader(torch.randn(STEPS, 64))
    with told() as messages:
        trainer(folder, guard, accelerator="cuda", devices=1, strategy=strategy).fit(model, batches)
    assert [message for message in messages if "Training goes on" in message] == []
    return guard.findings


def assert_names_the_planted_leak(findings, holder):
    (finding,) = findings
    assert finding.holder == holder
    assert "outputs.append(" in finding.stored_at.text
    assert finding.growth["cuda:0"] == pytest.approx(MIB, rel=0.1)


@each_strategy
@isolated
def test_a_healthy_lightning_fit_is_quiet(strategy, tmp_path):
    findings = fit(strategy, Model(leaks=False), tmp_path)
    assert findings == []


@each_strategy
@isolated
def test_a_device_leak_in_a_lightning_fit_is_named(strategy, tmp_path):
    assert_names_the_planted_leak(fit(strategy, Model(leaks=True), tmp_path), "model.outputs[]")


@isolated
def test_stop_under_fsdp_writes_its_checkpoint(tmp_path):
    os.environ["SIMULATED_GPU_KEEP_COPIES"] = "1"  # FSDP sends the optimiser's layout through the device.
    model = Model(leaks=True)
    fit("fsdp", model, tmp_path, action="stop", thresholds={"device_allocated": {"growth": "50 MiB"}})
    (path,) = tmp_path.rglob("*.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["global_step"] == model.batches < STEPS
    assert checkpoint["state_dict"]["net.2.weight"].shape == (512, 512)
    assert checkpoint["optimizer_states"][0]["state"]


@pytest.mark.parametrize(
    ("sharding", "state_dict_type", "mib"),
    [("FULL_SHARD", "full", 4), ("FULL_SHARD", "sharded", 1), ("NO_SHARD", "full", 4)],
)
@isolated
def test_the_room_for_a_checkpoint_under_fsdp_is_for_all_that_is_gathered(sharding, state_dict_type, mib):
    """This is the first of four ranks, in torch's own process group that sends nothing."""
    fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=0, world_size=4)
    layer, strategy = nn.Linear(1024, 1024, bias=False, device="cuda"), FSDPStrategy(state_dict_type=state_dict_type)
    strategy.model = FullyShardedDataParallel(layer, sharding_strategy=ShardingStrategy[sharding], use_orig_params=True)
    fitter = SimpleNamespace(lightning_module=layer, strategy=strategy, optimizers=[])
    assert lightning_trainer.checkpoint_bytes(fitter) == 1.25 * mib * MIB


@isolated
def test_a_parameter_that_is_spread_over_ranks_counts_whole_only_if_it_is_gathered():
    fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake_pg.FakeStore(), rank=0, world_size=4)
    layer = torch.distributed.fsdp.fully_shard(nn.Linear(1024, 1024, bias=False, device="cuda"))
    assert [saved_bytes(layer, layer.parameters(), is_gathered) for is_gathered in (True, False)] == [4 * MIB, MIB]


def train_with_hugging_face(folder, leaks):
    transformers = pytest.importorskip("transformers")
    from leakguard.integrations.transformers import LeakGuardCallback

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            loss, output = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            if leaks:
                self.outputs.append(output.logits.detach())
            return loss

    sizes = {"vocab_size": 4096, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), max_steps=STEPS, per_device_train_batch_size=2, **quiet)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(4096, (100, 32))]
    guard = LeakGuardCallback()
    run = Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[guard])
    run.outputs = []
    run.train()
    assert run.model.device.type == "cuda"
    return guard.findings


@isolated
def test_a_healthy_hugging_face_trainer_is_quiet(tmp_path):
    findings = train_with_hugging_face(tmp_path, leaks=False)
    assert findings == []


@isolated
def test_a_device_leak_in_a_hugging_face_trainer_is_named(tmp_path):
    assert_names_the_planted_leak(train_with_hugging_face(tmp_path, leaks=True), "trainer.outputs[]")
