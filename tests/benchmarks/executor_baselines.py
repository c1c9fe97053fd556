"""What the executor is measured against, each in a process of its own: bare gRPC, stock torchax."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import BytesValue

MODEL = "distilbert/distilbert-base-uncased"
BATCH = (8, 128)


def distilbert():
    """The encoder, and the arguments of one call."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    ids = torch.randint(1000, 20000, BATCH, generator=torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        parameter.sum()  # The file is mapped, and neither side should pay for reading it.
    return model, (ids, torch.ones_like(ids))


def bare():
    """Serves an echo and a sink until stdin closes."""

    def sink(requests, context):
        return BytesValue(value=b"%d" % sum(len(request.value) for request in requests))

    codec = BytesValue.FromString, BytesValue.SerializeToString
    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request, *codec),
        "Sink": grpc.stream_unary_rpc_method_handler(sink, *codec),
    }
    server = grpc.server(
        ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("Bare", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


def stock():
    """For each line of stdin, prints the seconds of one call. The first exports and compiles."""
    import jax
    import torch

    from tensoryard.executor.compiler import internals

    with internals.placeholders():  # or torchax would not import on this torch
        from torchax.export import exported_program_to_jax

    def prepare(model, args):
        with torch.no_grad():
            weights, function = exported_program_to_jax(torch.export.export(model, args))
        jitted, inputs = jax.jit(function), tuple(jax.numpy.asarray(x.numpy()) for x in args)
        return lambda: jax.block_until_ready(jitted(weights, inputs))

    prepare(torch.nn.Linear(4, 4), (torch.ones(4),))()  # The other side is warmed up likewise.
    model, args = distilbert()
    print("ready", flush=True)
    call = None
    for _ in sys.stdin:
        started = time.perf_counter()
        call = call or prepare(model, args)
        call()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    {"bare": bare, "stock": stock}[sys.argv[1]]()
