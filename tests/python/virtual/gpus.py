"""What the tests of virtual GPUs share."""

import torch
from rankwise.torch import simulate


def on_gpus(test):
    """Runs the test's body on two ranks, each of which has chosen its GPU."""

    def program(rank):
        torch.cuda.set_device(rank)
        test()

    def run():
        simulate(2, program, device="virtual")

    return run
