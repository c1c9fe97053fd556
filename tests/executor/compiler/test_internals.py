import subprocess
import sys

# In its own process, because importing torchax breaks parts of torch.export for good.
SCRIPT = """
import torch
names = lambda: (hasattr(torch.ops.aten.all, "dimname"), hasattr(torch.ops.aten, "qr"))
before = names()
from tensoryard.executor.compiler import internals
assert names() == before, "a placeholder outlived the import"
assert internals.torchax_function("aten.mul.Tensor")(2, 3) == 6
alpha = internals.Parameter("alpha", "number", keyword_only=True, required=False, default=1)
assert internals.parameters("aten.add.Tensor")[2] == alpha
"""


def test_private_names_exist_and_placeholders_are_gone():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
