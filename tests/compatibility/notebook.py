"""Fills an executor's data folder, as a user of a release would. That release's Python runs it.

Usage: notebook.py ADDRESS DATA_DIR. It leaves `expected.pt` for test_executor_data.py.
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import tensoryard

LOSS = nn.functional.mse_loss
ACCUMULATE = 2


def student(seed):
    """A model with buffers, and its optimizer. The seed changes the weights and the rate."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 2))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))


def batch(step):
    draws = torch.Generator().manual_seed(step)
    return torch.randn(8, 4, generator=draws), torch.randn(8, 2, generator=draws)


def main(address, data_dir):
    tpu, calls, states = tensoryard.connect(address), {}, {}
    for model, x in [
        (nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()), torch.randn(1, 2, 5, 5)),
        (nn.TransformerEncoderLayer(8, 2, 16), torch.randn(3, 2, 8)),
    ]:
        tpu.load(model.eval())(x)
        (new,) = {path.name for path in Path(data_dir).glob("principals/*/programs/*")} - {*calls}
        calls[new] = x, model(x).detach()

    model, optimizer = student(0)
    model[1].bias.requires_grad_(False)
    trainer = tpu.trainer(model, LOSS, optimizer, accumulate=ACCUMULATE)
    for step in range(4):
        trainer.step(*batch(step))
        if step == 2:  # between two updates, so that it holds gradients
            trainer.snapshot("by-hand", extra={"epoch": 7})
        states[trainer.steps] = trainer.state_dict()
    torch.save({"calls": calls, "states": states, "package": tensoryard.__file__}, "expected.pt")
    os._exit(0)  # The trainer stays open, so the executor saves it when it stops.


if __name__ == "__main__":
    main(*sys.argv[1:])
