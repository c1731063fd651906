"""`python -m sglang.srt.entrypoints.grpc_server FLAGS` serves gRPC on `--port`.

HTTP then takes a free port. With `--grpc-port` as well, each flag means what it always does.
"""

from appliance.config.settings import Settings
from sglang.launch_server import serve


def _serve_grpc_on_port(settings: Settings) -> Settings:
    if settings.grpc_port is not None or settings.node_rank:
        return settings
    return settings.model_copy(update={"grpc_port": settings.port, "port": 0})


if __name__ == "__main__":
    serve(_serve_grpc_on_port)
