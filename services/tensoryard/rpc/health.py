"""gRPC's health service, with watches that end when the server drains."""

import threading
from collections.abc import Callable
from typing import Any

from grpc_health.v1 import health, health_pb2


class Health(health.HealthServicer):
    """The health service that `serve` adds to every server, and drains at shutdown."""

    def __init__(self, service_name: str) -> None:
        super().__init__()
        self.set(service_name, health_pb2.HealthCheckResponse.SERVING)
        self._watchers: set[Callable[[Any], None]] = set()
        self._watchers_lock = threading.Lock()

    def Watch(self, request: Any, context: Any, send_response_callback: Any = None) -> Any:
        def forget() -> None:
            with self._watchers_lock:
                self._watchers.discard(send_response_callback)

        with self._watchers_lock:
            self._watchers.add(send_response_callback)
        if not context.add_callback(forget):
            forget()
        return super().Watch(request, context, send_response_callback)

    def drain(self) -> None:
        """Says NOT_SERVING and ends each watch, which would otherwise last out the whole drain."""
        self.enter_graceful_shutdown()
        with self._watchers_lock:
            watchers = list(self._watchers)
        for send in watchers:
            send(None)
