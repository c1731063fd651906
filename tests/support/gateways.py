"""The real gateways, and a client of the gRPC port."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import httpx
from smg_grpc_proto import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

from tests.support.server import KEY, bearer, free_port, wait_for

VERSIONS = {"smg": "1.13.0", "sglang-router": "0.3.2"}


def installed(name):
    """The Python of a gateway's own virtual environment. Both install a command `smg`."""
    home = Path(sys.prefix, "gateways", f"{name}-{VERSIONS[name]}")
    if not (home / "done").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        subprocess.run([home / "bin/pip", "install", "-q", f"{name}=={VERSIONS[name]}"], check=True)
        (home / "done").touch()
    return home / "bin/python"


class Gateway:
    """A running gateway, once `workers` of its workers are healthy."""

    def __init__(self, name, folder, *flags, workers=2, key=KEY):
        port = free_port()
        self._log = folder / f"{name}.log"
        flags = ["--host", "127.0.0.1", "--port", port, *flags]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        module = f"{name.replace('-', '_')}.launch_router"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [installed(name), "-m", module, *map(str, flags)],
                cwd=folder,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"},
                stdout=log,
                stderr=log,
            )
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, headers=bearer(key), timeout=120)
        try:
            wait_for(lambda: self.healthy() == workers)
            if any(str(flag).startswith("grpc://") for flag in flags):  # It loads a tokenizer.
                wait_for(lambda: self.http.get("/v1/tokenizers").json()["tokenizers"])
        except BaseException:
            self.__exit__()
            print(self.log)
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def healthy(self):
        """The number of healthy workers, or None until the gateway listens."""
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return sum(w["is_healthy"] for w in self.http.get("/workers").json()["workers"])
        return None


def grpc_address(server):
    return re.search(r"gRPC is at (\S+)", server.log)[1]


class Scheduler:
    """A client of SGLang's gRPC service, on its own connection: `scheduler.Method(**fields)`."""

    def __init__(self, server, key=KEY):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        address = server if isinstance(server, str) else grpc_address(server)
        self.channel = grpc.insecure_channel(address, options)
        self.metadata = [("authorization", f"Bearer {key}")] if key else []
        self._stub = SglangSchedulerStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def __getattr__(self, name):
        method = pb.DESCRIPTOR.services_by_name["SglangScheduler"].methods_by_name[name]
        kind = method.input_type._concrete_class
        call = getattr(self._stub, name)
        return lambda **fields: call(kind(**fields), metadata=self.metadata, timeout=120)

    def generate(self, ids, count=8, params=None, **fields):
        """Starts a generation. It is greedy, since the temperature is unset."""
        params = {"max_new_tokens": count, "ignore_eos": True} | (params or {})
        return self.Generate(tokenized={"input_ids": ids}, sampling_params=params, **fields)

    def complete(self, *args, **options):
        (reply,) = self.generate(*args, **options)
        return reply.complete


def grpc_status(call):
    """The name of a gRPC call's status code, and its message."""
    try:
        reply = call()
        if hasattr(reply, "cancel"):  # A stream raises only when it is read.
            list(reply)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""
