"""What a board has drawn is on disk at once, and a failed write leaves the user's file readable."""

import os
import signal

import pytest
from drawn import curves
from isolation import isolated
from torch.utils.tensorboard import SummaryWriter

from leakguard.report.tensorboard import WriterBoard, open_board


class Subclassed(SummaryWriter):
    def add_scalar(self, *args):
        super().add_scalar(*args)


@pytest.mark.parametrize("kind", [None, SummaryWriter, Subclassed])
def test_a_point_is_on_disk_before_the_board_is_closed(kind, tmp_path):
    board = WriterBoard(kind(tmp_path), owned=True) if kind else open_board(str(tmp_path))
    board.scalars({"a": 1.0, "b": 2.0}, 7)
    drawn = curves(tmp_path)
    board.close()
    assert drawn == {"a": {7: 1.0}, "b": {7: 2.0}}


@isolated
def test_a_disk_that_fills_in_mid_record_does_not_hide_the_users_later_points(tmp_path):
    resource = pytest.importorskip("resource")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with SummaryWriter(tmp_path) as writer:
        (file,) = tmp_path.iterdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(file) + 20, limits[1]))
        with pytest.raises(OSError):
            WriterBoard(writer).scalars({"ours": 1.0}, 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        writer.add_scalar("mine", 1.0, 0)
    assert curves(tmp_path) == {"mine": {0: 1.0}}
