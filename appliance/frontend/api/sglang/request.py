"""The body of /generate, and the jobs that it asks for."""

from functools import partial
from types import MappingProxyType
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from appliance.config.media import Modality
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body, merge_field
from appliance.frontend.inputs.fields import (
    IdPrompts,
    Label,
    PerPrompt,
    Priority,
    SamplingFields,
    Seed,
    TextPrompts,
    TokenCount,
    TopCount,
)
from appliance.frontend.inputs.job import FieldValue, JobSpec
from appliance.frontend.inputs.job_builder import JobBuilder
from appliance.frontend.inputs.known_fields import GENERATION_FIELDS
from appliance.frontend.inputs.media.processor import ProcessedMedia
from appliance.frontend.inputs.media.sources import MediaInput, refuse_media_options
from appliance.frontend.inputs.replica_routing import Hosts, Ports, Rank, Rooms
from appliance.frontend.inputs.sessions import SessionParams, SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.protocol.request import LogprobOptions
from appliance.web.errors import invalid

T = TypeVar("T")
_Ids = Annotated[list[StrictInt], Field(max_length=limits.MAX_SCORED_IDS, fail_fast=True)]
_Sources = str | Annotated[list[Any], Field(max_length=limits.MAX_PROMPTS)]


def _as_id_lists(given: object) -> object:
    is_nested = isinstance(given, list) and given and not isinstance(given[0], int)
    return given if is_nested else [given]


class SamplingParams(SamplingFields):
    model_config = ConfigDict(extra="forbid")  # Here an unknown name is a misspelt one.
    nullable = ("max_new_tokens",)

    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenCount = 0
    sampling_seed: Seed | None = None
    seed: Seed | None = None
    stream_interval: Annotated[int, Field(ge=1)] | None = None


class GenerateRequest(Body):
    # Here `modalities` describes the input.
    unsupported = MappingProxyType(
        {k: v for k, v in GENERATION_FIELDS.items() if k != "modalities"}
    )
    hints = Body.hints | {"modalities"}
    forwarded = SamplingParams.accepted_names()

    model: Label = ""  # Only an adapter's name has an effect.
    text: TextPrompts = None
    input_ids: IdPrompts = None
    input_embeds: list[Any] | None = None
    image_data: _Sources = []
    video_data: _Sources = []
    audio_data: _Sources = []
    sampling_params: PerPrompt[SamplingParams] = [SamplingParams()]
    rid: PerPrompt[Label] | None = None
    lora_path: PerPrompt[Label | None] = [None]
    stream: bool = False
    return_logprob: PerPrompt[bool] = [False]
    logprob_start_len: PerPrompt[Annotated[int, Field(ge=-1)]] = [-1]
    top_logprobs_num: PerPrompt[TopCount] = [0]
    return_text_in_logprobs: bool = False
    priority: Priority = 0
    extra_key: PerPrompt[Label] = [""]
    cache_salt: PerPrompt[Label] = [""]
    token_ids_logprob: Annotated[PerPrompt[_Ids | None], BeforeValidator(_as_id_lists)] = [None]
    return_hidden_states: PerPrompt[bool] = [False]
    return_routed_experts: PerPrompt[bool] = [False]
    session_params: SessionParams | None = None
    data_parallel_rank: Rank = None
    routed_dp_rank: Rank = None
    bootstrap_host: Hosts = [None]
    bootstrap_port: Ports = [None]
    bootstrap_room: Rooms = [None]
    require_reasoning: bool = False

    @classmethod
    def _arrange(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Moves the sampling fields of the top level into `sampling_params`."""
        moved = {name: fields.pop(name) for name in [*fields] if name in cls.forwarded}
        if not moved:
            return fields
        given = fields.get("sampling_params", {})
        if not isinstance(given, dict):
            raise invalid(next(iter(moved)), "put it into each object of sampling_params")
        params = dict(given)
        for name, value in moved.items():
            merge_field(params, name, value, name)
        return fields | {"sampling_params": params}

    @property
    def source(self) -> tuple[str, Any]:
        return source(text=self.text, input_ids=self.input_ids, input_embeds=self.input_embeds)

    def media_inputs(self) -> list[list[MediaInput]]:
        """Of each prompt. In a batch, a list has an entry for each; a lone medium goes to all."""
        field, given = self.source
        is_many = is_batch(field, given)
        each: list[list[MediaInput]] = [
            [] for _ in range(min(len(given), limits.MAX_PROMPTS) if is_many else 1)
        ]
        total = 0
        for modality in get_args(Modality):
            if not (sources := getattr(self, name := f"{modality}_data")):
                continue
            is_nested = isinstance(sources, list) and (is_many or isinstance(sources[0], list))
            for own, entry in zip(
                each, _spread(name, sources if is_nested else [sources], len(each)), strict=True
            ):
                listed = entry if isinstance(entry, list) else [entry]
                total += len(listed) if entry is not None else 0
                if total > limits.MAX_MEDIA:
                    raise invalid(name, f"too many media: the limit is {limits.MAX_MEDIA}")
                own += [_attachment(modality, one) for one in listed if one is not None]
        return each

    def asks(
        self,
        builder: JobBuilder,
        models: list[SelectedModel],
        turn: SessionTurn | None,
        media: list[list[ProcessedMedia]],
    ) -> list[JobSpec]:
        field, given = self.source
        if field == "input_embeds":
            if any(media):
                raise invalid(field, "media need a prompt of text or ids")
            if turn or (any(self.return_logprob) and max(self.logprob_start_len, default=0) >= 0):
                raise invalid(field, "a session, and prompt logprobs, need tokens")
            prompts = _embedded(given if is_batch(field, given) else [given], builder.hidden_size)
        else:
            prompts = [(ids, b"") for ids in builder.prompts(field, given)[1]]
        if self.return_text_in_logprobs:
            builder.encoder("return_text_in_logprobs")
        if len({params.n for params in self.sampling_params}) > 1:
            raise invalid("sampling_params.n", "it must be equal across a batch")

        def column(name: str) -> list[Any]:
            return _spread(name, getattr(self, name), len(prompts))

        logprob_options = map(
            partial(_scoring, builder),
            *map(
                column,
                ["return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"],
            ),
        )
        columns = map(
            column,
            [
                "sampling_params",
                "return_hidden_states",
                "return_routed_experts",
                "extra_key",
                "cache_salt",
            ],
        )
        rows = zip(
            prompts,
            media,
            _spread("lora_path", models, len(prompts)),
            logprob_options,
            *columns,
            strict=True,
        )
        return [
            JobSpec(
                model=model,
                prompt=FieldValue(field, prompt),
                fields=params,
                max_tokens=FieldValue("max_new_tokens", params.max_new_tokens),
                min_tokens=FieldValue("min_new_tokens", params.min_new_tokens),
                default_tokens=None if "max_new_tokens" in params.model_fields_set else 128,
                seed=params.seed if params.sampling_seed is None else params.sampling_seed,
                logprob_options=logprob_options,
                echo=bool(logprob_options and logprob_options.prompt_from is not None),
                salt=tuple(salt),
                priority=self.priority,
                turn=turn,
                embeddings=embeddings,
                hidden="all" if wants_hidden else "none",
                returns_routed_experts=routes,
                media=items,
                may_reason=self.require_reasoning,
            )
            for (
                prompt,
                embeddings,
            ), items, model, logprob_options, params, wants_hidden, routes, *salt in rows
        ]


def _attachment(modality: Modality, given: object) -> MediaInput:
    field, url = f"{modality}_data", given.get("url") if isinstance(given, dict) else given
    refuse_media_options(field, given)
    if not isinstance(url, str):
        raise invalid(field, "give a data URL, base64 or a URL; or lists of those")
    return MediaInput(modality, url, field)


def source(**fields: Any) -> tuple[str, Any]:
    """The one of these that holds the prompts."""
    given = [(name, value) for name, value in fields.items() if value is not None]
    if len(given) != 1:
        raise invalid("text", f"give one of {', '.join(fields)}")
    field, value = given[0]
    first = value[0] if value and isinstance(value, list) else value
    if isinstance(first, str) != (field == "text"):
        kinds = {"text": "a string", "input_ids": "a list of token ids"}
        raise invalid(field, f"give {kinds.get(field, 'a list of vectors')}, or a list of those")
    return field, value


def is_batch(field: str, given: Any) -> bool:
    for _ in range(["text", "input_ids", "input_embeds"].index(field)):
        given = given[0] if isinstance(given, list) and given else None
    return isinstance(given, list)


def sample_ids(
    rids: list[str] | None, default: str, prompts: int, n: int
) -> tuple[str, list[tuple[str, ...]]]:
    """The call's name; and for each sample, the id of its prompt, if that has one, then its own."""
    given = rids or [default]
    name = given[0] if len(given) == 1 else default
    if len(given) == 1 and prompts > 1:
        return name, [(f"{name}_{index}",) for index in range(prompts * n)]
    each = _spread("rid", given, prompts)
    return name, [
        (rid, f"{rid}_{index}") if n > 1 else (rid,) for rid in each for index in range(n)
    ]


def _scoring(
    builder: JobBuilder, is_scored: bool, start: int, top: int, ids: list[int] | None
) -> LogprobOptions | None:
    builder.check_ids("token_ids_logprob", ids or [])
    return (
        LogprobOptions(top, start if start >= 0 else None, tuple(ids or ())) if is_scored else None
    )


def _embedded(prompts: list[Any], hidden_size: int) -> list[tuple[list[int], bytes]]:
    """Each prompt as placeholders for its tokens, and its vectors."""
    limit = limits.MAX_EMBEDDING_VALUE
    rule = f"a prompt is a list of vectors of {hidden_size:,} numbers, each within ±{limit:g}"
    if len(prompts) > limits.MAX_PROMPTS:
        raise invalid("input_embeds", f"the limit is {limits.MAX_PROMPTS:,} prompts")
    try:
        arrays = [np.array(prompt, np.float64) for prompt in prompts]
    except (TypeError, ValueError, OverflowError):
        raise invalid("input_embeds", rule) from None
    if not all(a.shape[1:] == (hidden_size,) and (abs(a) <= limit).all() for a in arrays):
        raise invalid("input_embeds", rule)
    return [([0] * len(array), array.astype(np.float32).tobytes()) for array in arrays]


def _spread(field: str, values: list[T], prompts: int) -> list[T]:
    if len(values) not in (1, prompts):
        raise invalid(field, f"{len(values):,} values for {prompts:,} prompts")
    return values * prompts if len(values) == 1 else values
