"""From a route's fields to a checked job: nothing else reaches the engine."""

import asyncio
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from appliance.config.front import RequestConfig
from appliance.config.model import ModelInfo
from appliance.frontend import limits
from appliance.frontend.fields import SamplingDefaults, SamplingFields
from appliance.frontend.served import Served
from appliance.frontend.text.stream import TextOptions
from appliance.frontend.text.tokenizer import TextEncoder
from appliance.protocol.request import Identity, Request, Sampling, Scoring
from appliance.web.errors import ApiError, invalid

T = TypeVar("T")
_GREEDY_BELOW = 1e-6
_LARGEST = 1e9  # Of a bias, a temperature or a penalty's inverse: float32 stays finite.
_INLINE_BYTES = 8 << 10  # A body up to this size is prepared faster than a thread wakes.


class Named(NamedTuple):
    """A value with the field that it came from, for errors."""

    field: str
    value: Any


@dataclass(frozen=True, slots=True)
class Ask:
    """What a route wants for one prompt."""

    model: Served
    prompt: Named  # Token ids.
    fields: SamplingFields
    max_tokens: Named  # None: `default_tokens`.
    min_tokens: Named
    default_tokens: int | None = None  # None: until the context is full.
    seed: int | None = None
    scoring: Scoring | None = None
    echo: bool = False
    salt: tuple[str, ...] = ()
    priority: int = 0


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, ready for the engine but for its id."""

    request: Request
    text: TextOptions
    model: str
    elastic: bool = False  # It named no `max_tokens`, so a quota may shorten it.


class JobBuilder:
    def __init__(self, config: RequestConfig, model: ModelInfo, encoder: TextEncoder | None):
        self._config = config
        self._model = model
        self._encoder = encoder
        self._defaults = SamplingDefaults(**model.sampling_defaults)
        self._seeds = random.Random(config.random_seed)
        self._workers = ThreadPoolExecutor(max_workers=2, thread_name_prefix="prepare")

    async def off_loop(self, body_bytes: int, work: Callable[[], T]) -> T:
        """Small bodies skip the threads, so that they never queue behind large ones."""
        if body_bytes <= _INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    def encoder(self, field: str) -> TextEncoder:
        if self._encoder is None:
            raise invalid(
                field, "there is no tokenizer (--skip-tokenizer-init): send input_ids to /generate"
            )
        return self._encoder

    def check_length(self, field: str, characters: int) -> None:
        """Refuses text that cannot fit, without the cost of tokenizing it."""
        context = self._model.context_length
        if (
            characters > context * self.encoder(field).longest_token
            and not self._config.auto_truncate
        ):
            raise invalid(
                field,
                f"{characters:,} characters cannot fit a context of {context:,} tokens: "
                "shorten it, or start with --allow-auto-truncate",
            )

    def prompts(self, field: str, given: Any) -> tuple[list[Any], list[list[int]]]:
        """Takes text, ids, or a list of either. Returns the prompts as given, and as ids."""
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_batch else [given]
        if len(prompts) > limits.MAX_PROMPTS:
            raise invalid(
                field, f"{len(prompts):,} prompts, but the limit is {limits.MAX_PROMPTS:,}"
            )
        kinds = set(map(type, prompts))
        if kinds not in ({str}, {list}):
            raise invalid(field, "give text, token ids, or a list of one of the two")
        if not all(prompts):
            raise invalid(field, "a prompt is empty")
        if kinds == {list}:
            return prompts, prompts
        self.check_length(field, max(map(len, prompts)))
        return prompts, self.encoder(field).encode(prompts)

    def build(self, asks: list[Ask], max_length: int) -> list[Job]:
        if (total := sum(ask.fields.n for ask in asks)) > limits.MAX_SEQUENCES:
            raise invalid("n", f"{total:,} sequences, but the limit is {limits.MAX_SEQUENCES:,}")
        shared: dict[int, tuple[dict[str, Any], TextOptions]] = {}  # Prompts often share fields.
        jobs = []
        for ask in asks:
            if id(ask.fields) not in shared:
                shared[id(ask.fields)] = self._sampling(ask.fields), self._text_options(ask)
            settings, text = shared[id(ask.fields)]
            prompt, max_tokens = self._fit(ask, max_length)
            self._check_ids(ask.prompt.field, prompt)
            if ask.min_tokens.value > max_tokens:
                raise invalid(
                    ask.min_tokens.field, f"it is above the {max_tokens:,} tokens allowed"
                )
            if ask.min_tokens.value and len(settings["stop_ids"]) >= self._model.sampled_ids:
                raise invalid(
                    ask.min_tokens.field, "stop_token_ids leave no token to reach it with"
                )
            seed = self._seeds.getrandbits(64) if ask.seed is None else ask.seed % 2**64
            sampling = Sampling(max_tokens, ask.min_tokens.value, seed=seed, **settings)
            identity = Identity(salt=ask.salt if any(ask.salt) else (), adapter=ask.model.adapter)
            request = Request(
                0, prompt, sampling, ask.fields.n, ask.scoring, identity, ask.priority
            )
            jobs.append(Job(request, text, ask.model.name, elastic=ask.max_tokens.value is None))
        echoed = sum(_echoed(job.request) for job, ask in zip(jobs, asks, strict=True) if ask.echo)
        if echoed > limits.MAX_ECHOED:
            raise invalid(
                asks[0].prompt.field,
                f"the reply would repeat {echoed:,} prompt tokens and logprobs, but the limit is "
                f"{limits.MAX_ECHOED:,}: send fewer prompts at once",
            )
        scored = [(job.request, job.request.scoring.top) for job in jobs if job.request.scoring]
        if (
            count := sum(r.sampling.max_tokens * r.n * top for r, top in scored)
        ) > limits.MAX_OUTPUT_LOGPROBS:
            limit = limits.MAX_OUTPUT_LOGPROBS
            raise invalid(
                asks[0].max_tokens.field,
                f"{count:,} logprobs, but the limit is {limit:,}: lower it",
            )
        return jobs

    def _fit(self, ask: Ask, max_length: int) -> tuple[list[int], int]:
        prompt, wanted = ask.prompt.value, ask.max_tokens.value
        holds = f"the {'context' if max_length == self._model.context_length else 'KV pool'} holds"
        mend = "or start with --allow-auto-truncate"
        if not prompt:
            raise invalid(ask.prompt.field, "a prompt is empty")
        longest = max_length if wanted == 0 else max_length - 1
        if len(prompt) > longest and not (self._config.auto_truncate and longest):
            message = (
                f"{ask.prompt.field} has {len(prompt):,} tokens but {holds} {max_length:,}, "
                f"output included: shorten it, {mend}"
            )
            raise ApiError(400, message, ask.prompt.field, "context_length_exceeded")
        prompt = prompt[:longest]
        room = max_length - len(prompt)
        if wanted is None:
            return prompt, room if ask.default_tokens is None else min(ask.default_tokens, room)
        if wanted > room and not self._config.auto_truncate:
            message = (
                f"{ask.max_tokens.field} is {wanted:,} and the prompt has {len(prompt):,} tokens, "
                f"but {holds} {max_length:,}: ask for {room:,} or fewer, {mend}"
            )
            raise ApiError(400, message, ask.max_tokens.field, "context_length_exceeded")
        return prompt, min(wanted, room)

    def _check_ids(self, field: str, ids: list[Any]) -> None:
        size = self._model.spec.vocab_size
        if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= size):
            wrong = next(i for i in ids if type(i) is not int or not 0 <= i < size)
            raise invalid(field, f"{repr(wrong)[:40]} is not a token id from 0 to {size - 1:,}")

    def _sampling(self, fields: SamplingFields) -> dict[str, Any]:
        self._check_ids("logit_bias", list(fields.logit_bias))
        self._check_ids("stop_token_ids", fields.stop_token_ids)
        values = {
            name: getattr(fields if name in fields.model_fields_set else self._defaults, name)
            for name in SamplingDefaults.model_fields
        }
        temperature, top_k = values["temperature"], values["top_k"]
        stop_ids = () if fields.ignore_eos else (*self._model.end_ids, *fields.stop_token_ids)
        return values | {
            "temperature": 0.0 if temperature < _GREEDY_BELOW else min(temperature, _LARGEST),
            "top_k": top_k if 0 < top_k < self._model.sampled_ids else 0,
            "repetition_penalty": max(values["repetition_penalty"], 1 / _LARGEST),
            "logit_bias": {
                i: min(max(b, -_LARGEST), _LARGEST)
                for i, b in fields.logit_bias.items()
                if i < self._model.sampled_ids
            },
            "stop_ids": frozenset(stop_ids),
        }

    def _text_options(self, ask: Ask) -> TextOptions:
        fields = ask.fields
        if stops := tuple(sorted(filter(None, fields.stop))):
            self.encoder("stop")
        return TextOptions(
            stops, fields.no_stop_trim, fields.skip_special_tokens, ask.min_tokens.value
        )


def _echoed(request: Request) -> int:
    start, top = (request.scoring.prompt_from, request.scoring.top) if request.scoring else (0, 0)
    return (len(request.prompt) - (start or 0)) * request.n * (1 + top)
