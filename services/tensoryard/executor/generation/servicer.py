"""The RPC of `tensoryard.executor.v1.Executor` that generates tokens."""

from collections.abc import Iterator

from tensoryard.api.executor.v1.generation_pb2 import GenerateRequest, GenerateResponse
from tensoryard.executor.generation.bursts import BurstDecoder
from tensoryard.program import decoding
from tensoryard.rpc.call import Call


class GenerationServicer:
    """Translates `Generate` into a call on the decoder, and each burst into a reply."""

    def __init__(self, decoder: BurstDecoder) -> None:
        self._decoder = decoder

    def Generate(self, request: GenerateRequest, call: Call) -> Iterator[GenerateResponse]:
        decoding.check_request(request)
        for tokens in self._decoder.generate(request, call):
            yield GenerateResponse(token_ids=tokens.reshape(-1).tolist())
