"""The program that a check runs under `tensoryard run`. It calls a model until its input ends."""

import select
import signal
import sys

import torch

SIZE = 64 << 20
INTACT = b"intact\n"


def main(device: str) -> None:
    signal.alarm(600)  # If its check is killed, nothing else would end it while it is paused.
    expected = torch.empty(SIZE // 8, dtype=torch.int64).random_()
    model = torch.nn.Identity()
    model.register_buffer("values", expected.to(device, copy=True))
    model(None)
    print("running", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        model(None)
    if not torch.equal(model.get_buffer("values").cpu(), expected):
        sys.exit("The model's buffer has changed.")
    sys.stdout.buffer.write(INTACT)


if __name__ == "__main__":
    main(sys.argv[1])
