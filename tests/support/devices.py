"""One test body for the CPU and for CUDA, so that the GPU tests cannot rot unseen."""

import importlib
import sys
from pathlib import Path

import pytest

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def place(device):
    """The device's name in a finding's `growth`."""
    return "host" if device == "cpu" else "cuda:0"


def example(name):
    """For isolated tests only: it changes `sys.path`."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    return importlib.import_module(name)
