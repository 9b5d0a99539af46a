"""Runs a function on two gloo ranks on loopback. As a script, it is a plain loop for torchrun."""

import datetime
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import leakguard

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
GROWTH = {"host_heap": {"growth": "10 MiB"}}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def on_two_ranks(work, folder, **arguments):
    """What `work(rank, folder, **arguments)` returned on each."""
    import isolation  # noqa: F401  (it has the fork server load the libraries)

    context, port = multiprocessing.get_context("forkserver"), free_port()
    ranks = [context.Process(target=_as_rank, args=(rank, port, work, folder, arguments)) for rank in range(2)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(180)
        assert [process.exitcode for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return results(folder)


def results(folder):
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


def _as_rank(rank, port, work, folder, arguments):
    from runs import leak_warnings, skip_libraries

    os.environ.update(LOOPBACK, MASTER_PORT=port, WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    skip_libraries()
    with leak_warnings() as shown:
        result = work(rank, folder, **arguments)
    Path(folder, f"{rank}.json").write_text(json.dumps(result | {"shown": shown}))


def plain_loop(rank, folder, leaking=(1,), wrap="ddp", lengths=(200, 200), accumulate=1, **settings):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    model, kept, error = _wrapped(wrap), [], None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    try:
        with leakguard.watch(log_dir=Path(folder, "logs"), **settings) as guard:
            for step in range(1, lengths[rank] + 1):
                if step % accumulate == 0:  # the ranks run free in between
                    model(torch.randn(4, 8)).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                if rank in leaking:
                    kept.append(torch.ones(2**16))
                guard.step()
                if guard.should_stop:
                    dist.barrier()  # as a checkpoint would
                    break
    except leakguard.LeakError as raised:
        error = str(raised)
    dist.destroy_process_group()
    findings = [each.to_dict() for each in guard.findings]
    return {"steps": step, "error": error, "findings": findings}


def _wrapped(wrap):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    if wrap == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return torch.nn.parallel.DistributedDataParallel(model) if wrap == "ddp" else model


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), sys.argv[1]
    Path(folder, f"{rank}.json").write_text(json.dumps(plain_loop(rank, folder, action="raise")))
