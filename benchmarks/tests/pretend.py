"""A CPU in the GPU's place, and peers that go wrong. Other processes import these by name."""

import os
import time

import torch

from benchmarks.attention.contest import Gpu


class Cpu(Gpu):
    device, target = "cpu", "c"

    def start(self):
        pass

    wait = start

    def copies(self, size):
        return 2

    def microseconds(self, launches, copies, rounds):
        """Each takes a microsecond for each letter of its name."""
        for launch in launches.values():
            for copy in [*range(copies)] * 2:
                launch(copy)
        return {name: float(len(name)) for name in launches}


def raising(case, device):
    raise ValueError("no luck")


def dying(case, device):
    os._exit(1)


def hanging(case, device):
    time.sleep(600)


def wrong(case, device):
    return lambda q, k, v: torch.ones_like(q)
