"""An OTLP collector, over gRPC or HTTP, that keeps what it gets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


class Collector:
    """A collector on a local port, for the protocol `grpc` or else HTTP."""

    def __init__(self, protocol):
        self.spans = []
        self.services = set()
        if protocol == "grpc":
            self._server = grpc.server(ThreadPoolExecutor(2))
            service.add_TraceServiceServicer_to_server(self, self._server)
            port = self._server.add_insecure_port("127.0.0.1:0")
            self._server.start()
            self._stop = lambda: self._server.stop(0)
        else:
            self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
            port = self._server.server_port
            self._stop = self._server.shutdown
            threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def _handler(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        return Handler
