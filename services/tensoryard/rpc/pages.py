"""The metrics port: /metrics, and /healthz, since a kubelet's gRPC probe cannot use TLS."""

from collections.abc import Iterable
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

import prometheus_client
from grpc_health.v1 import health, health_pb2
from prometheus_client.registry import Collector

from tensoryard.errors import Unauthenticated
from tensoryard.rpc.security.auth import Authenticator

_Response = health_pb2.HealthCheckResponse

# The labels that say whose work a series is about.
_NAMING_LABELS = frozenset({"workload", "workload_id", "owner", "principal"})


class _Anonymous(Collector):
    """The process's metrics, less each series that names someone or their work."""

    def collect(self) -> Iterable[prometheus_client.Metric]:
        for family in prometheus_client.REGISTRY.collect():
            family.samples = [s for s in family.samples if _NAMING_LABELS.isdisjoint(s.labels)]
            yield family


def start(host: str, port: int, checks: health.HealthServicer, auth: Authenticator) -> WSGIServer:
    """Serves the pages on a thread. /healthz is 200 while `checks` say SERVING, and else 503."""
    anonymous = prometheus_client.CollectorRegistry(auto_describe=False)
    anonymous.register(_Anonymous())
    server, _ = prometheus_client.start_http_server(port, host, anonymous)
    without_names = prometheus_client.make_wsgi_app(anonymous)
    with_names = prometheus_client.make_wsgi_app()

    def app(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def say(status: str, text: str) -> list[bytes]:
            start_response(status, [("Content-Type", "text/plain")])
            return [f"{text}\n".encode()]

        if request["PATH_INFO"] == "/healthz":
            # The context serves only to refuse an unknown name, and the empty name is known.
            status = checks.Check(health_pb2.HealthCheckRequest(), None).status  # type: ignore[arg-type]
            code = "200 OK" if status == _Response.SERVING else "503 Service Unavailable"
            return say(code, _Response.ServingStatus.Name(status))
        try:
            trusted = auth.may_read_names(request.get("HTTP_AUTHORIZATION", ""), *request["ends"])
        except Unauthenticated as error:
            return say("401 Unauthorized", str(error))
        page: Iterable[bytes] = (with_names if trusted else without_names)(request, start_response)
        return page

    server.RequestHandlerClass = _Handler
    server.set_app(app)
    return server


class _Handler(WSGIRequestHandler):
    """Tells the pages both ends of the connection, which WSGI leaves out, and logs nothing."""

    def get_environ(self) -> WSGIEnvironment:
        ends = self.client_address[:2], self.connection.getsockname()[:2]
        return super().get_environ() | {"ends": ends}

    def log_message(self, *_: object) -> None:
        pass
