"""Runs a test in a process of its own, since the guard sees everything that earlier tests left in memory."""

import functools
import importlib
import multiprocessing
import os
import reprlib
import sys
import traceback

import pytest

# Forking from a server that has the libraries loaded saves several seconds a test.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.utils.tensorboard",
        "lightning",
        "pytorch_lightning",
        "pytest",
        "leakguard.integrations.lightning",
        "leakguard.integrations.loop",
    ]
)
TIMEOUT = 300


def isolated(test):
    """Decorate a module-level test. Its arguments must pickle: parameters and `tmp_path` do."""

    @functools.wraps(test)
    def run(**arguments):
        receiver, sender = _CONTEXT.Pipe(duplex=False)
        job = (sender, test.__module__, test.__name__, arguments, dict(os.environ))
        child = _CONTEXT.Process(target=_run_in_child, args=job)
        child.start()
        sender.close()
        try:
            outcome, text = receiver.recv() if receiver.poll(TIMEOUT) else ("failed", f"no end after {TIMEOUT} s")
        except EOFError:
            child.join()
            outcome, text = "failed", f"the process died with exit code {child.exitcode}"
        finally:
            child.join(10)
            child.kill()
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)

    return run


def _run_in_child(sender, module, name, arguments, environment):
    import torch

    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        result = "passed", ""
    except pytest.skip.Exception as skip:
        result = "skipped", str(skip)
    except BaseException as error:
        result = "failed", traceback.format_exc() + _locals_of(error, module)
    sys.stdout.flush()
    sender.send(result)


def _locals_of(error, module):
    """Pytest does not rewrite assertions here, so the test's variables stand in for its explanation."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 1500
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals["__name__"] == module]
    return "".join(f"  {name} = {short.repr(value)}\n" for f in frames[-1:] for name, value in f.f_locals.items())
