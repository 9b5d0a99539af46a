"""This module lays out TensorBoard's Custom Scalars tab."""

from contextlib import closing
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter, summary

from leakguard.model.sample import tag
from leakguard.report.tensorboard import FileBoard, is_remote

# TensorBoard colours by run and has no legend, so only signals that must be compared share a chart.
_DEVICE_CHARTS = {
    "Device: allocated (MiB)": ["device_allocated"],
    "Device: reserved (MiB)": ["device_reserved"],
    "Device: taken from the driver (MiB)": ["device_driver"],
    "Device: added by forward, backward, rest (MiB)": ["device_forward", "device_backward", "device_rest"],
    "Device: peak (MiB)": ["device_peak"],
    "Device: fragmentation": ["device_fragmentation"],
    "Host: pinned (MiB)": ["host_pinned"],
}
_HOST_CHARTS = {
    "Live autograd nodes": ["autograd_nodes"],
    "Host: heap in use (MiB)": ["host_heap"],
    "Host: resident (MiB)": ["host_rss"],
    "Host: added by forward, backward, rest (MiB)": ["host_forward", "host_backward", "host_rest"],
    "Open files": ["open_files"],
    "DataLoader workers, if any (MiB)": ["worker_memory"],
}


def write(folder: str, with_device: bool) -> None:
    """`folder` must be a run of its own: a second layout in a run replaces the user's, but those of two runs merge."""
    charts = _DEVICE_CHARTS | _HOST_CHARTS if with_device else _HOST_CHARTS
    layout = {"LeakGuard": {title: ["Multiline", [tag(n) + "$" for n in names]] for title, names in charts.items()}}
    if is_remote(folder):
        with SummaryWriter(folder) as writer:
            writer.add_custom_scalars(layout)
    elif not any(Path(folder).glob("events.out.tfevents.*")):
        with closing(FileBoard(folder)) as board:
            board.write(summary.custom_scalars(layout), 0)
