"""The body of /generate, and the job specs that it stands for."""

from types import MappingProxyType
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, StrictInt

from appliance.config.media import Modality
from appliance.frontend.api.sglang.batch_fields import is_batch, per_prompt, prompt_field
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body, merge_field
from appliance.frontend.inputs.bootstrap_rooms import Hosts, Ports, Rooms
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
from appliance.frontend.inputs.known_fields import GENERATION_FIELDS
from appliance.frontend.inputs.media.processors.base import ProcessedMedia
from appliance.frontend.inputs.media.sources import MediaInput, refuse_media_options
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.frontend.inputs.replica_routing import Rank
from appliance.frontend.inputs.sessions import SessionParams, SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.protocol.request import LogprobOptions
from appliance.web.errors import invalid

_DEFAULT_MAX_TOKENS = 128
_Ids = Annotated[list[StrictInt], Field(max_length=limits.MAX_LOGPROB_IDS, fail_fast=True)]
_Sources = str | Annotated[list[Any], Field(max_length=limits.MAX_PROMPTS)]

# The fields that `job_specs` reads for each prompt.
_PER_PROMPT = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "sampling_params",
    "return_hidden_states",
    "return_routed_experts",
    "extra_key",
    "cache_salt",
)


def _as_id_lists(given: object) -> object:
    is_nested = isinstance(given, list) and given and not isinstance(given[0], int)
    return given if is_nested else [given]


class SamplingParams(SamplingFields):
    """The sampling parameters of one prompt, or of all."""

    model_config = ConfigDict(extra="forbid")  # Here an unknown name is a misspelt one.
    nullable = ("max_new_tokens",)

    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenCount = 0
    sampling_seed: Seed | None = None
    seed: Seed | None = None
    stream_interval: Annotated[int, Field(ge=1)] | None = None


def _for_all(value: int | str | None) -> Any:
    """A `PerPrompt` field's default. Pydantic would deep-copy a plain list for each request."""
    return Field(default_factory=[value].copy, json_schema_extra={"default": [value]})


class GenerateRequest(Body):
    """The body of /generate. Most fields take one value, or a list with one for each prompt."""

    # Here `modalities` describes the input.
    unsupported = MappingProxyType(
        {k: v for k, v in GENERATION_FIELDS.items() if k != "modalities"}
    )
    hints = Body.hints | {"modalities"}
    forwarded = SamplingParams.accepted_names()

    model: Label = ""  # With only one model, any name means that.
    text: TextPrompts = None
    input_ids: IdPrompts = None
    input_embeds: list[Any] | None = None
    image_data: _Sources = []
    video_data: _Sources = []
    audio_data: _Sources = []
    sampling_params: PerPrompt[SamplingParams] = [SamplingParams()]
    rid: PerPrompt[Label] | None = None
    lora_path: PerPrompt[Label | None] = _for_all(None)
    stream: bool = False
    return_logprob: PerPrompt[bool] = _for_all(value=False)
    logprob_start_len: PerPrompt[Annotated[int, Field(ge=-1)]] = _for_all(-1)
    top_logprobs_num: PerPrompt[TopCount] = _for_all(0)
    return_text_in_logprobs: bool = False
    priority: Priority = 0
    extra_key: PerPrompt[Label] = _for_all("")
    cache_salt: PerPrompt[Label] = _for_all("")
    token_ids_logprob: Annotated[PerPrompt[_Ids | None], BeforeValidator(_as_id_lists)] = _for_all(
        None
    )
    return_hidden_states: PerPrompt[bool] = _for_all(value=False)
    return_routed_experts: PerPrompt[bool] = _for_all(value=False)
    session_params: SessionParams | None = None
    data_parallel_rank: Rank = None
    routed_dp_rank: Rank = None
    bootstrap_host: Hosts = _for_all(None)
    bootstrap_port: Ports = _for_all(None)
    bootstrap_room: Rooms = _for_all(None)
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
    def prompt_field(self) -> FieldValue:
        return prompt_field(
            text=self.text, input_ids=self.input_ids, input_embeds=self.input_embeds
        )

    def media_inputs(self) -> list[list[MediaInput]]:
        """Each prompt's media. In a batch, a list has an entry for each; one item goes to all."""
        given = self.prompt_field
        is_many = is_batch(given)
        num_prompts = min(len(given.value), limits.MAX_PROMPTS) if is_many else 1
        by_prompt: list[list[MediaInput]] = [[] for _ in range(num_prompts)]
        num_items = 0
        for modality in get_args(Modality):
            field = f"{modality}_data"
            sources = getattr(self, field)
            if not sources:
                continue
            is_per_prompt = isinstance(sources, list) and (is_many or isinstance(sources[0], list))
            entries = per_prompt(field, sources if is_per_prompt else [sources], num_prompts)
            for inputs, entry in zip(by_prompt, entries, strict=True):
                if entry is None:
                    continue
                listed = entry if isinstance(entry, list) else [entry]
                num_items += len(listed)
                if num_items > limits.MAX_MEDIA:
                    raise invalid(field, f"too many media items: the limit is {limits.MAX_MEDIA}")
                inputs += [_media_input(modality, one) for one in listed if one is not None]
        return by_prompt

    def job_specs(
        self,
        processor: PromptProcessor,
        models: list[SelectedModel],
        turn: SessionTurn | None,
        media: list[list[ProcessedMedia]],
    ) -> list[JobSpec]:
        """A spec for each prompt. `models` has one entry for each of `lora_path`."""
        given = self.prompt_field
        prompts = self._prompts(
            given, processor, has_media=any(media), has_session=turn is not None
        )
        if self.return_text_in_logprobs:
            processor.encoder("return_text_in_logprobs")  # Raises if there is no tokenizer.
        if len({params.n for params in self.sampling_params}) > 1:
            raise invalid("sampling_params.n", "it must be equal across a batch")
        models = per_prompt("lora_path", models, len(prompts))
        columns = {
            name: per_prompt(name, getattr(self, name), len(prompts)) for name in _PER_PROMPT
        }
        specs = []
        for index, (ids, embeddings) in enumerate(prompts):
            values = {name: column[index] for name, column in columns.items()}
            params = values["sampling_params"]
            processor.check_ids("token_ids_logprob", values["token_ids_logprob"] or [])
            logprob_options = _logprob_options(values)
            is_length_given = "max_new_tokens" in params.model_fields_set  # Null is no limit.
            spec = JobSpec(
                model=models[index],
                prompt=FieldValue(given.field, ids),
                sampling=params,
                max_tokens=FieldValue("max_new_tokens", params.max_new_tokens),
                min_tokens=FieldValue("min_new_tokens", params.min_new_tokens),
                default_max_tokens=None if is_length_given else _DEFAULT_MAX_TOKENS,
                seed=params.seed if params.sampling_seed is None else params.sampling_seed,
                logprob_options=logprob_options,
                echo=logprob_options is not None and logprob_options.prompt_from is not None,
                salt=(values["extra_key"], values["cache_salt"]),
                priority=self.priority,
                session_turn=turn,
                embeddings=embeddings,
                hidden="all" if values["return_hidden_states"] else "none",
                returns_routed_experts=values["return_routed_experts"],
                media=media[index],
                may_reason=self.require_reasoning,
            )
            specs.append(spec)
        return specs

    def _prompts(
        self, given: FieldValue, processor: PromptProcessor, has_media: bool, has_session: bool
    ) -> list[tuple[list[int], bytes]]:
        """Each prompt's token ids, and the embeddings that replace theirs, if any do."""
        if given.field != "input_embeds":
            return [(ids, b"") for ids in processor.tokenize(given.field, given.value)]
        if has_media:
            raise invalid(given.field, "media need a prompt of text or ids")
        has_start = max(self.logprob_start_len, default=0) >= 0
        if has_session or (any(self.return_logprob) and has_start):
            raise invalid(given.field, "a session, and prompt logprobs, need tokens")
        return _embedded(given.value if is_batch(given) else [given.value], processor.hidden_size)


def _media_input(modality: Modality, given: object) -> MediaInput:
    field = f"{modality}_data"
    refuse_media_options(field, given)
    url = given.get("url") if isinstance(given, dict) else given
    if not isinstance(url, str):
        raise invalid(field, "give a data URL, base64 or a URL; or lists of those")
    return MediaInput(modality, url, field)


def _logprob_options(values: dict[str, Any]) -> LogprobOptions | None:
    if not values["return_logprob"]:
        return None
    start = values["logprob_start_len"]
    return LogprobOptions(
        top=values["top_logprobs_num"],
        prompt_from=start if start >= 0 else None,
        ids=tuple(values["token_ids_logprob"] or ()),
    )


def _embedded(prompts: list[Any], hidden_size: int) -> list[tuple[list[int], bytes]]:
    """Each prompt as placeholders for its tokens, and its vectors."""
    limit = limits.MAX_EMBEDDING_VALUE
    expected = f"a prompt is a list of vectors of {hidden_size:,} numbers, each within ±{limit:g}"
    if len(prompts) > limits.MAX_PROMPTS:
        raise invalid("input_embeds", f"the limit is {limits.MAX_PROMPTS:,} prompts")
    try:
        arrays = [np.array(prompt, np.float64) for prompt in prompts]
    except (TypeError, ValueError, OverflowError):
        raise invalid("input_embeds", expected) from None
    if not all(a.shape[1:] == (hidden_size,) and (abs(a) <= limit).all() for a in arrays):
        raise invalid("input_embeds", expected)
    return [([0] * len(array), array.astype(np.float32).tobytes()) for array in arrays]
