"""The executor on a GPU, beside eager CUDA PyTorch and stock torchax in one process.

    python -m tests.benchmarks.gpu_executor [call] [train] [generate]

The model is a random Llama in bfloat16, so nothing is downloaded. Each side has a process, and the
GPU, to itself. One that fails or hangs is reported, and the others still run.
"""

import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.benchmarks.savers import in_child, reply
from tests.benchmarks.table import show
from tests.gpu.hardware import ABSENT, COMPUTE, PLATFORM, REAL, card

WIDTH, LAYERS, VOCABULARY = (2048, 2, 32000) if REAL else (256, 1, 512)
BATCH = (4, 2048) if REAL else (1, 640)
PROMPTS, NEW = ((8, 128), 128) if REAL else ((2, 16), 8)
ROUNDS, LR, SIDE_SECONDS = 5, 1e-4, 140 if REAL else 600
EAGER, OURS, STOCK = "eager PyTorch", "the executor", "stock torchax"


class Loss(torch.nn.Module):
    """Returns only the loss, so that no side pays for moving logits."""

    def __init__(self):
        import transformers

        super().__init__()
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=WIDTH * 11 // 4,
            num_hidden_layers=LAYERS,
            num_attention_heads=WIDTH // 128,
            num_key_value_heads=max(1, WIDTH // 512),
            max_position_embeddings=BATCH[1],
            eos_token_id=None,
        )
        self.llama = transformers.LlamaForCausalLM(config).bfloat16().eval()

    def forward(self, ids):
        return self.llama(ids, labels=ids, use_cache=False).loss


def generating(generate, ids):
    return lambda: generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW).shape[1]


@contextmanager
def eager(work, model, ids):
    model, ids = model.to(COMPUTE), ids.to(COMPUTE)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def train():
        optimizer.zero_grad()
        (loss := model(ids)).backward()
        optimizer.step()
        return loss.item()

    call = torch.no_grad()(lambda: model(ids).item())
    yield {"call": call, "train": train, "generate": generating(model.llama.generate, ids)}[work]


@contextmanager
def ours(work, model, ids):
    import tensoryard
    from tests.servers import running

    with (
        tempfile.TemporaryDirectory() as folder,
        running("executor", Path(folder), f"--platform={PLATFORM}") as server,
    ):
        tpu = tensoryard.connect(server.address)
        try:
            if work == "generate":
                yield generating(lambda *a, **k: tpu.generate(model.llama, *a, **k), ids)
            elif work == "call":
                remote = tpu.load(model)
                yield lambda: remote(ids).item()
            else:
                trainer = tpu.trainer(model, None, torch.optim.AdamW(model.parameters(), LR))
                yield lambda: trainer.step(ids).item()
        finally:
            print(server.log_path.read_text()[-4000:], file=sys.stderr)
            tpu.close(discard=True)


@contextmanager
def stock(work, model, ids):
    def prepare():
        model.llama.set_attn_implementation("eager")  # Stock torchax cannot convert the default.
        warnings.simplefilter("ignore", FutureWarning)
        with torch.no_grad():  # before torchax's import, which breaks tracing
            exported = torch.export.export(model, (ids,)).run_decompositions()

        import jax
        import optax

        from tensoryard.executor.compiler import internals

        with internals.placeholders():  # or torchax would not import on the newest torch
            from torchax import default_env
            from torchax.export import exported_program_to_jax

        # Its own list of the state is out of order when a model has constants, as this one does.
        function = exported_program_to_jax(exported, export_raw=True)[2]
        tensors = exported.state_dict | exported.constants
        state = [tensors[spec.target] for spec in exported.graph_signature.input_specs[:-1]]
        weights = default_env().t2j_copy([tensor.detach() for tensor in state])
        tokens, optimizer = jax.numpy.asarray(ids.int().numpy()), optax.adamw(LR, weight_decay=0.01)
        count = len(list(model.parameters()))
        parameters, buffers = list(weights[:count]), list(weights[count:])

        def loss(parameters, tokens):
            return function(parameters + buffers, (tokens,))[0]

        def step(parameters, state, tokens):
            value, gradients = jax.value_and_grad(loss)(parameters, tokens)
            updates, state = optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, updates), state, value

        if work == "call":
            jitted = jax.jit(loss)
            while True:
                yield float(jitted(parameters, tokens))
        jitted, state = jax.jit(step, donate_argnums=(0, 1)), optimizer.init(parameters)
        while True:
            parameters, state, value = jax.block_until_ready(jitted(parameters, state, tokens))
            yield float(value)

    yield prepare().__next__  # The first round exports and compiles, as the executor's does.


SIDES = {EAGER: eager, OURS: ours, STOCK: stock}


def measure(work, side):
    """The seconds and the result of each round: a loss, or the length of the text."""
    model, rounds = Loss(), []
    ids = torch.randint(VOCABULARY, PROMPTS if work == "generate" else BATCH)
    started = time.perf_counter()
    with SIDES[side](work, model, ids) as once:
        for _ in range(1 + ROUNDS):
            result = once()
            rounds.append((time.perf_counter() - started, result))
            started = time.perf_counter()
    return rounds


def compare(work):
    """Whether every side ran, and the executor had eager's results."""
    tokens = PROMPTS[0] * NEW if work == "generate" else BATCH[0] * BATCH[1]
    shape = f"{PROMPTS} and {NEW} new tokens" if work == "generate" else BATCH
    print(f"{work}: {shape}")
    rates, results = {}, {}
    sides = [EAGER, OURS] if work == "generate" else SIDES  # Stock torchax has no generate.
    for side in sides:
        try:
            rounds = in_child(__spec__.name, "measure", work, side, timeout=SIDE_SECONDS)
        except subprocess.SubprocessError as error:
            show(side, f"FAILED ({type(error).__name__}): see standard error")
            continue
        (first, *later), results[side] = zip(*rounds, strict=True)
        rates[side] = tokens / statistics.median(later)
        figure = f"{rates[side]:,.0f} tokens/s, first result in {first:.1f} s"
        losses = f", loss {results[side][0]:.3f} to {results[side][-1]:.3f}"
        show(side, figure + losses * (work != "generate"))
    if not {EAGER, OURS} <= rates.keys():
        return False
    for side in (side for side in rates if side != OURS):
        show(f"{OURS} / {side}", f"{rates[OURS] / rates[side]:.2f}x")
    pairs = zip(results[OURS], results[EAGER], strict=True)
    if not (same := all(abs(got - wanted) <= 0.02 * wanted for got, wanted in pairs)):
        show("WRONG", f"{results[OURS]}, where eager has {results[EAGER]}")
    return same and len(rates) == len(sides)


def main(names):
    if not torch.cuda.is_available():
        sys.exit(ABSENT)
    print(f"A {LAYERS}-layer Llama, {WIDTH} wide, in bfloat16, on {card()}")
    right = [compare(work) for work in names or ("train", "call", "generate")]
    sys.exit(0 if all(right) else 1)


if __name__ == "__main__":
    reply(measure(*sys.argv[2:])) if sys.argv[1:2] == ["measure"] else main(sys.argv[1:])
