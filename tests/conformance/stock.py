"""Cases through torchax as it is published: its tensors and its defaults, under `jax.jit`.

Importing this spoils torch.export for the process, so it runs in one of its own.
"""

import jax
import numpy as np
import torch
from torch.testing._internal import common_methods_invocations

from tensoryard.executor.compiler.internals import placeholders
from tests.conformance.verdicts import REFUSED

import torchax  # isort: skip


class Stock:
    keeps_types = False  # By default it narrows 64-bit types. Only a changed value counts.

    def __init__(self):
        with placeholders():
            self.env = torchax.default_env()
        # OpInfo's wrapper for random ops raises once torchax has registered its device.
        common_methods_invocations.wrapper_set_seed = lambda op, /, *args, **kw: op(*args, **kw)

    def run(self, cases):
        env, plain = self.env, {}
        env.manual_seed(0)  # or it would hold a key from the last trace

        def function(inputs):
            results = {}
            with env:
                for i, (case, arrays) in enumerate(zip(cases, inputs, strict=True)):
                    for j, value in enumerate(case.function(env.j2t_iso(arrays))):
                        if isinstance(value, torchax.tensor.Tensor | torchax.view.View):
                            results[i, j] = value.jax()
                        else:
                            plain[i, j] = value
            return results

        inputs = [[x.resolve_conj().numpy() for x in case.inputs()] for case in cases]
        compiled = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
        found = plain | {key: torch.tensor(np.array(x)) for key, x in compiled(inputs).items()}
        return [[found[key] for key in sorted(found) if key[0] == i] for i in range(len(cases))]

    def verdict(self, case, error):
        return REFUSED
