"""A server of a Python program's own, with the methods of SGLang's `Runtime`."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from typing import TYPE_CHECKING, Any, Self

from appliance.launch.python import python_command, python_environment

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Params = Mapping[str, Any]
_STOP_SECONDS = 15


class ServerError(RuntimeError):
    """The server could not start, or refused a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Reply(str):
    """The reply's JSON, as SGLang returns it, with its fields at hand."""

    @property
    def samples(self) -> list["Reply"]:
        """One for each prompt and each of `n`."""
        data = json.loads(self)
        return [Reply(json.dumps(one)) for one in data] if isinstance(data, list) else [self]

    @property
    def text(self) -> str:
        return str(self._field("text"))

    @property
    def output_ids(self) -> list[int]:
        return list(self._field("output_ids"))

    @property
    def embedding(self) -> list[float]:
        return list(self._field("embedding"))

    @property
    def meta_info(self) -> dict[str, Any]:
        return dict(self._field("meta_info"))

    def _field(self, name: str) -> Any:
        if isinstance(data := json.loads(self), list):
            raise TypeError(f"this reply has {len(data)} samples: take one from .samples")
        return data[name]


class Runtime:
    """Each keyword is a flag of `appliance serve`. The server ends with the program, at the latest.

    It has free ports, keys and a data folder of its own, and reads no APPLIANCE_ variable.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        folder = tempfile.TemporaryDirectory(prefix="appliance-")
        given = {name: value for name, value in flags.items() if value is not None}
        self._flags = {
            "model_path": model_path,
            "port": 0,
            "admin_port": 0,
            "data_dir": folder.name,
            "api_key": secrets.token_urlsafe(32),
            "admin_api_key": secrets.token_urlsafe(32),
            "log_level": "error",
            "drain_timeout": 0,
            "env_file": os.devnull,
        } | given
        self.api_key: str = str(self._flags["api_key"])
        self.admin_api_key: str = str(self._flags["admin_api_key"])
        tether, far = socket.socketpair()
        with far:
            process = subprocess.Popen(
                python_command("appliance.launch.tethered", str(far.fileno()), folder.name),
                env=python_environment(os.environ),
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                start_new_session=True,  # Ctrl-C is for the program to handle.
            )
        self.pid: int = process.pid
        self._stop = weakref.finalize(self, _stop, process, tether, folder, os.getpid())
        try:
            self.url, self.admin_url = _start(tether, self._flags)
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        self._stop()

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        sampling_params: Params | Sequence[Params] | None = None,
        return_logprob: bool | Sequence[bool] = False,
        logprob_start_len: int | Sequence[int] | None = None,
        top_logprobs_num: int | Sequence[int] | None = None,
        lora_path: str | Sequence[str | None] | None = None,
        **fields: Any,
    ) -> Reply:
        """`fields` are any others of /generate."""
        body = _source(prompt) | fields
        body |= {
            "sampling_params": sampling_params,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "lora_path": lora_path,
        }
        with self._call("/generate", body) as response:
            return Reply(response.read().decode())

    def stream(
        self, prompt: Prompt, sampling_params: Params | None = None, **fields: Any
    ) -> Iterator[str]:
        """The text, piece by piece. Leaving the loop ends the request."""
        pieces = _Pieces(self._flags)
        with self._call("/generate", _streamed(prompt, sampling_params, fields)) as response:
            while data := response.read1():
                yield from pieces.feed(data)

    async def async_generate(
        self, prompt: Prompt, sampling_params: Params | None = None, **fields: Any
    ) -> AsyncIterator[str]:
        """As `stream`."""
        import aiohttp

        pieces, body = _Pieces(self._flags), _streamed(prompt, sampling_params, fields)
        async with (
            aiohttp.ClientSession(headers=self._headers, timeout=aiohttp.ClientTimeout()) as http,
            http.post(f"{self.url}/generate", data=_encoded(body)) as response,
        ):
            if not response.ok:
                raise _refusal(await response.json(), response.status)
            async for data in response.content.iter_any():
                for piece in pieces.feed(data):
                    yield piece

    add_request = async_generate

    def encode(self, prompt: Prompt | Sequence[Prompt]) -> Reply:
        """With a model that could generate, it needs `is_embedding=True`."""
        with self._call("/encode", _source(prompt)) as response:
            return Reply(response.read().decode())

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        from transformers import AutoTokenizer

        with self._call("/server_info", None) as response:
            info = json.load(response)
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            info["tokenizer_path"],
            revision=info["revision"] if info["tokenizer_path"] == info["model_path"] else None,
            cache_dir=info["download_dir"],
            trust_remote_code=info["trust_remote_code"],
        )
        return tokenizer

    @property
    def _headers(self) -> dict[str, str]:
        if not self._stop.alive:
            raise ServerError("this runtime has been shut down")
        return {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}

    @contextmanager
    def _call(self, path: str, body: Params | None) -> Iterator[HTTPResponse]:
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            method, data = ("GET", None) if body is None else ("POST", _encoded(body))
            connection.request(method, path, data, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise _refusal(json.load(response), response.status)
                yield response


class _Pieces:
    """From the bytes of a stream to what is new in its text."""

    def __init__(self, flags: Params) -> None:
        self._is_cumulative = not flags.get("incremental_streaming_output")
        self._pending, self._seen = b"", 0

    def feed(self, data: bytes) -> Iterator[str]:
        *frames, self._pending = (self._pending + data).split(b"\n\n")
        for event in [json.loads(frame[6:]) for frame in frames if frame.startswith(b"data: {")]:
            if "error" in event:
                raise _refusal(event, None)
            if piece := event["text"][self._seen :]:
                self._seen += len(piece) * self._is_cumulative
                yield piece


def _start(tether: socket.socket, flags: Params) -> tuple[str, str]:
    words = []
    for name, value in flags.items():
        if value is not None:
            for one in value if isinstance(value, list | tuple) else [value]:
                text = json.dumps(one) if isinstance(one, dict | bool) else str(one)
                words.append(f"--{name.replace('_', '-')}={text}")
    tether.sendall(json.dumps(words).encode() + b"\n")
    with tether.makefile("rb") as answers:
        answer = json.loads(answers.readline() or b"{}")
    if "url" not in answer:
        raise ServerError(answer.get("error", "the server ended while it started: see its log"))
    return answer["url"], answer["admin_url"]


def _stop(
    process: "subprocess.Popen[bytes]",
    tether: socket.socket,
    folder: "tempfile.TemporaryDirectory[str]",
    owner: int,
) -> None:
    if os.getpid() != owner:  # A fork of the program is leaving.
        return
    with tether, suppress(OSError):
        tether.shutdown(socket.SHUT_RDWR)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()
    folder.cleanup()


def _source(prompt: Prompt | Sequence[Prompt]) -> dict[str, Any]:
    is_text = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], str))
    return {"text" if is_text else "input_ids": prompt}


def _streamed(prompt: Prompt, params: Params | None, fields: Params) -> dict[str, Any]:
    is_batch = not isinstance(prompt, str) and any(isinstance(p, Sequence) for p in prompt)
    if is_batch or (params or {}).get("n", 1) != 1:
        raise ValueError("a stream has one prompt and one sample: use generate for more")
    return {**_source(prompt), **fields, "sampling_params": params, "stream": True}


def _encoded(body: Params) -> bytes:
    return json.dumps(body).encode()


def _refusal(body: Params, status: int | None) -> ServerError:
    return ServerError(body["error"]["message"], status)
