"""A quick part of the accuracy benchmark: a leak for each cause beside its fixed twin, and some healthy growth."""

import json
import multiprocessing
import os
import platform
from pathlib import Path

import pytest
from isolation import isolated

if platform.libc_ver()[0] != "glibc":
    pytest.skip("the scorer reads glibc's heap", allow_module_level=True)

import score

CAUSES = {
    "norm_buffer_with_grad": "graph-chain",
    "step_reports_keep_graphs": "graph-retained",
    "ctx_keeps_intermediate": "ctx-state",
    "ctx_stash_in_dataclass": "ctx-state",
    "extractor_hooks_left_behind": "hook-pileup",
    "class_attribute_attention_maps": "tensor-hoard",
    "validation_results_kept": "python-objects",
    "optimizer_state_of_dead_params": "tensor-hoard",
    "numpy_slice_pins_logits": "view-pins-base",
    "self_callback_gc_off": "reference-cycle",
    "cached_exception_reraised": "exception-frames",
    "slow_log_history": "python-objects",
    "linked_simulator_states": "tensor-hoard",
    "worker_cache": "worker-growth",
    "worker_copy_on_read": "worker-growth",
    "log_handler_per_step": "handles",
    "native_malloc": "native-heap",
}
HEALTHY = [
    "epoch_outputs_cleared",
    "first_epoch_cache",
    "long_graph_then_backward",
    "persistent_worker_caches_small_set",
    "progressive_resizing",
    "replay_buffer_fill",
    "truncated_bptt",
]


def run(name, leaky, folder):
    (path,) = Path(score.__file__).parent.glob(f"*/{name}.py")
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    score.child(str(score.unmarked_copy(path, folder)), leaky, {})
    return path, json.loads(Path("result.json").read_text())


@pytest.mark.parametrize("name", CAUSES)
@isolated
def test_a_leak_gets_one_finding_with_its_cause_holder_and_line(name, tmp_path):
    path, result = run(name, True, tmp_path)
    missed = [
        what for what, held in score.judge(path, result).items() if not held and what not in ("in_run", "watched")
    ]
    assert not missed
    assert result["findings"][0]["cause"] == CAUSES[name]


@pytest.mark.parametrize("name", [*CAUSES, *HEALTHY])
@isolated
def test_a_healthy_run_is_quiet(name, tmp_path):
    _, result = run(name, False, tmp_path)
    assert result["findings"] == []
