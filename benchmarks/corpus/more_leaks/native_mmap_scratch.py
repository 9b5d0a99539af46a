"""A decoder maps anonymous scratch memory for each batch (libc stands in for an extension) and never unmaps it.
RSS climbs, and malloc's counters see nothing."""

import ctypes
import mmap

import torch
from torch import nn

STYLE = "loop"
CAUSE = "native-heap"
HOLDER = None
STEPS = 400

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
ACCESS, FLAGS = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


def decode(packet, leaky):
    scratch = libc.mmap(None, packet.nbytes, ACCESS, FLAGS, -1, 0)  # culprit
    ctypes.memmove(scratch, packet.data_ptr(), packet.nbytes)  # culprit
    frames = torch.empty_like(packet)
    ctypes.memmove(frames.data_ptr(), scratch, packet.nbytes)
    if not leaky:
        libc.munmap(scratch, packet.nbytes)
    return frames


def build(leaky: bool):
    torch.manual_seed(0)
    net = nn.Linear(4096, 4)
    opt = torch.optim.SGD(net.parameters(), lr=1e-4)
    while True:
        loss = net(decode(torch.randn(16, 4096), leaky)).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        yield
