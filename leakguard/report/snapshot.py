"""A bounded record of the CUDA allocator's events, dumped for PyTorch's memory viewer on out-of-memory."""

import os

import torch

from leakguard import torch_private

MOST_EVENTS = 20_000


class Snapshots:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._began = self._is_ours = False

    def begin(self) -> None:
        """This does nothing until CUDA is initialised, so call it again now and then."""
        if not self._began and torch.cuda.is_initialized():
            self._began = True
            self._is_ours = torch_private.start_cuda_history(MOST_EVENTS)

    def dump(self, rank: int, step: int) -> str | None:
        if not torch.cuda.is_initialized():
            return None
        os.makedirs(self._folder, exist_ok=True)
        path = os.path.join(self._folder, f"oom-rank{rank}-step{step}.pickle")
        torch_private.dump_cuda_snapshot(path)
        return path

    def close(self) -> None:
        if self._is_ours:  # Stopping would erase anyone else's history.
            self._is_ours = False
            torch_private.stop_cuda_history()
