"""Runs the `leakguard` command as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from subprocess import CompletedProcess

from isolation import _CONTEXT, TIMEOUT

LEAKGUARD = [sys.executable, "-m", "leakguard"]

MODEL = """\
import sys
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
"""

TRAIN = (
    MODEL
    + """\
optimizer = torch.optim.Adam(model.parameters())
total = 0
for step in range(150):
    loss = model(torch.randn(16, 32)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total = total + loss
print("trained")
"""
)
FIXED = TRAIN.replace("total + loss", "total + loss.item()")


def write(folder, source, name="train.py"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return name


def line_of(source, text):
    return next(number for number, line in enumerate(textwrap.dedent(source).split("\n"), 1) if text in line)


def fresh(folder, *words, launcher=LEAKGUARD, **environment):
    """In a new interpreter, which costs seconds if the script loads torch."""
    command = [*launcher, *words]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT
    )


def forked(folder, *words):
    """In a process that has torch and Lightning loaded already."""
    child = _CONTEXT.Process(target=_main, args=(folder, words))
    child.start()
    child.join(TIMEOUT)
    child.kill()
    return CompletedProcess(words, child.exitcode, *((folder / name).read_text() for name in ("stdout", "stderr")))


def _main(folder, words):
    import torch

    from leakguard.cli import main

    os.chdir(folder)
    torch.set_num_threads(1)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.exit(main(words))


def report(folder, place="logs"):
    done = fresh(folder, "report", "--json", place)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
