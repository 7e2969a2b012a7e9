"""A table of probes that go wrong in every way. Import it once the package is loaded."""

import os
import resource
import signal
import sys
import time

import torch

Probe = next(module.Probe for name, module in sys.modules.items() if name.endswith(".diagnostics.trial"))
damage = []  # as a faulty kernel leaves in a CUDA context


def crash(x):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)


def fault(x):
    damage.append(x)
    raise RuntimeError("an illegal memory access\nand advice")


def exhaust(x):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


def probe(path, ours, stock=torch.neg):
    return Probe(path, "a probe", lambda new: [new(8, 8)], ours, stock)


PROBES = (
    probe("hangs", lambda x: time.sleep(600)),
    probe("hangs", torch.neg),
    probe("crashes", crash),
    probe("faults", fault),
    probe("right", lambda x: x if damage else -x),
    probe("wrong", torch.abs),
    probe("too large", exhaust),
    probe("no peer", torch.neg, fault),
)
