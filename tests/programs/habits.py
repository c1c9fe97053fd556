"""Does things to its modules' memory that `tensoryard run` must not notice, and prints the results.

It knows nothing of Tensoryard, and keeps its modules until its input closes.
"""

import json
import sys
import warnings

import numpy as np
import torch
from torch.ao import quantization

warnings.simplefilter("ignore")
torch.manual_seed(0)
x, results = torch.ones(64), []
lent, viewed, exported, regrown = (torch.nn.Linear(64, 64, bias=False) for _ in range(4))

arrays = [np.ones((64, 64), "float32"), viewed.weight.detach().numpy()]
arrays.append(np.from_dlpack(exported.weight.detach()))
lent.weight.data = torch.from_numpy(arrays[0])
for module, array in zip((lent, viewed, exported), arrays, strict=True):
    results.append(module(x))
    array += 1
    results.append(module(x))

regrown.register_buffer("table", torch.zeros(8))
regrown(x)
results.append(regrown.table.resize_(10_000).fill_(1))
storage = regrown.weight.untyped_storage()
storage.resize_(0), storage.resize_(64 * 64 * 4), regrown.weight.data.fill_(2)
results.append(regrown(x))

trained = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Linear(64, 64))
trained.qconfig = quantization.get_default_qat_qconfig("x86")
trained = quantization.prepare_qat(trained)
results += [trained(torch.randn(4, 64)) for _ in range(2)]

print(json.dumps([result.sum().item() for result in results]), flush=True)
sys.stdin.read()
