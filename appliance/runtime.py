"""Starts a server from a Python program, with the methods of SGLang's `Runtime`."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import httpx

from appliance.launch.python import python_command, python_environment

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Params = Mapping[str, Any]
_STOP_SECONDS = 15
# The server is on this machine and speaks plain HTTP: use no proxy, and load no certificates.
_CLIENT_OPTIONS: Params = {"timeout": None, "trust_env": False, "verify": False}


class ServerError(RuntimeError):
    """The server could not start, or refused a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Reply(str):
    """A reply as a JSON string, which is what SGLang returns, with its fields as properties."""

    @property
    def samples(self) -> list["Reply"]:
        """One reply for each prompt and each of `n`."""
        data = json.loads(self)
        if isinstance(data, list):
            return [Reply(json.dumps(sample)) for sample in data]
        return [self]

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
        data = json.loads(self)
        if isinstance(data, list):
            raise TypeError(f"this reply has {len(data)} samples: take one from .samples")
        return data[name]


class Runtime:
    """A server in a subprocess, which ends with the program at the latest.

    Each keyword is a flag of `appliance serve`. By default the server gets free ports, new keys
    and a temporary data folder. It reads no APPLIANCE_ variable.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        folder = tempfile.TemporaryDirectory(prefix="appliance-")
        defaults = {
            "model_path": model_path,
            "port": 0,
            "admin_port": 0,
            "data_dir": folder.name,
            "api_key": secrets.token_urlsafe(32),
            "admin_api_key": secrets.token_urlsafe(32),
            "log_level": "error",
            "drain_timeout": 0,
            "env_file": os.devnull,
        }
        self._flags = defaults | {name: value for name, value in flags.items() if value is not None}
        self.api_key: str = str(self._flags["api_key"])
        self.admin_api_key: str = str(self._flags["admin_api_key"])
        our_socket, its_socket = socket.socketpair()
        with its_socket:
            module = "appliance.launch.runtime_supervisor"
            process = subprocess.Popen(
                python_command(module, str(its_socket.fileno()), folder.name),
                env=python_environment(os.environ),
                stdin=subprocess.DEVNULL,
                pass_fds=[its_socket.fileno()],
                start_new_session=True,  # Ctrl-C is for the program to handle.
            )
        self.pid: int = process.pid
        self._stop = weakref.finalize(self, _stop_server, process, our_socket, folder, os.getpid())
        try:
            self.url, self.admin_url = _start_server(our_socket, self._flags)
        except BaseException:
            self.shutdown()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Stops the server, and removes its temporary data folder."""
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
        """Generates for one prompt or a batch. `fields` are any other fields of /generate."""
        body = {
            **_prompt_field(prompt),
            **fields,
            "sampling_params": sampling_params,
            "return_logprob": return_logprob,
            "logprob_start_len": logprob_start_len,
            "top_logprobs_num": top_logprobs_num,
            "lora_path": lora_path,
        }
        return Reply(self._call("/generate", body).text)

    def stream(
        self, prompt: Prompt, sampling_params: Params | None = None, **fields: Any
    ) -> Iterator[str]:
        """Yields the text as it is generated. Leaving the loop aborts the request."""
        deltas = _TextDeltas(self._flags)
        request = self._request("/generate", _stream_body(prompt, sampling_params, fields))
        with httpx.stream(**request, **_CLIENT_OPTIONS) as response:
            if response.is_error:
                response.read()
                raise _server_error(response.json(), response.status_code)
            for data in response.iter_bytes():
                yield from deltas.feed(data)

    async def async_generate(
        self, prompt: Prompt, sampling_params: Params | None = None, **fields: Any
    ) -> AsyncIterator[str]:
        """The asynchronous form of `stream`."""
        deltas = _TextDeltas(self._flags)
        request = self._request("/generate", _stream_body(prompt, sampling_params, fields))
        async with httpx.AsyncClient(**_CLIENT_OPTIONS) as http, http.stream(**request) as response:
            if response.is_error:
                await response.aread()
                raise _server_error(response.json(), response.status_code)
            async for data in response.aiter_bytes():
                for delta in deltas.feed(data):
                    yield delta

    add_request = async_generate

    def encode(self, prompt: Prompt | Sequence[Prompt]) -> Reply:
        """Embeds one prompt or a batch. A generative model needs `is_embedding=True`."""
        return Reply(self._call("/encode", _prompt_field(prompt)).text)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Loads the server's tokenizer in this process."""
        from transformers import AutoTokenizer

        info = self._call("/server_info").json()
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            info["tokenizer_path"],
            revision=info["revision"] if info["tokenizer_path"] == info["model_path"] else None,
            cache_dir=info["download_dir"],
            trust_remote_code=info["trust_remote_code"],
        )
        return tokenizer

    def _call(self, path: str, body: Params | None = None) -> httpx.Response:
        response = httpx.request(**self._request(path, body), **_CLIENT_OPTIONS)
        if response.is_error:
            raise _server_error(response.json(), response.status_code)
        return response

    def _request(self, path: str, body: Params | None) -> dict[str, Any]:
        """The arguments of httpx for a POST of `body`, or for a GET if there is none."""
        if not self._stop.alive:
            raise ServerError("this runtime has been shut down")
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        return {
            "method": "GET" if body is None else "POST",
            "url": self.url + path,
            "headers": headers,
            # Not httpx's `json`, which raises on a NaN that the server would refuse by name.
            "content": None if body is None else json.dumps(body),
        }


class _TextDeltas:
    """Turns the bytes of a /generate stream into the new text of each event.

    httpx's `iter_lines` would not do, as it also splits at U+2028 inside the text.
    """

    def __init__(self, flags: Params) -> None:
        self._is_cumulative = not flags.get("incremental_streaming_output")
        self._partial_frame = b""
        self._num_chars_to_skip = 0

    def feed(self, data: bytes) -> Iterator[str]:
        *frames, self._partial_frame = (self._partial_frame + data).split(b"\n\n")
        for frame in frames:
            if not frame.startswith(b"data: {"):  # A comment, or [DONE].
                continue
            event = json.loads(frame.removeprefix(b"data: "))
            if "error" in event:
                raise _server_error(event, status=None)
            delta = event["text"][self._num_chars_to_skip :]
            if self._is_cumulative:
                self._num_chars_to_skip += len(delta)
            if delta:
                yield delta


def _command_line(flags: Params) -> list[str]:
    """The keywords as flags. A list repeats its flag."""
    words = []
    for name, value in flags.items():
        if value is None:
            continue
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            text = json.dumps(item) if isinstance(item, dict | bool) else str(item)
            words.append(f"--{name.replace('_', '-')}={text}")
    return words


def _start_server(supervisor: socket.socket, flags: Params) -> tuple[str, str]:
    """Sends the flags, and waits for the URLs of the data and admin ports."""
    supervisor.sendall(json.dumps(_command_line(flags)).encode() + b"\n")
    with supervisor.makefile("rb") as incoming:
        answer = json.loads(incoming.readline() or b"{}")
    if "url" not in answer:
        raise ServerError(answer.get("error", "the server ended while it started: see its log"))
    return answer["url"], answer["admin_url"]


def _stop_server(
    process: "subprocess.Popen[bytes]",
    supervisor: socket.socket,
    folder: "tempfile.TemporaryDirectory[str]",
    owner_pid: int,
) -> None:
    if os.getpid() != owner_pid:  # A fork of the program is exiting.
        return
    with supervisor, suppress(OSError):
        supervisor.shutdown(socket.SHUT_RDWR)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()
    process.wait()
    folder.cleanup()


def _prompt_field(prompt: Prompt | Sequence[Prompt]) -> dict[str, Any]:
    is_text = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], str))
    return {"text": prompt} if is_text else {"input_ids": prompt}


def _stream_body(prompt: Prompt, params: Params | None, fields: Params) -> dict[str, Any]:
    is_batch = not isinstance(prompt, str) and any(isinstance(item, Sequence) for item in prompt)
    num_samples = params.get("n", 1) if params else 1
    if is_batch or num_samples != 1:
        raise ValueError("a stream has one prompt and one sample: use generate for more")
    return {**_prompt_field(prompt), **fields, "sampling_params": params, "stream": True}


def _server_error(body: Params, status: int | None) -> ServerError:
    return ServerError(body["error"]["message"], status)
