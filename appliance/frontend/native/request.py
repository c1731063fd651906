"""The body of /generate, and the jobs that it asks for."""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field

from appliance.frontend import limits
from appliance.frontend.fields import (
    Body,
    IdPrompts,
    Label,
    Priority,
    SamplingFields,
    Seed,
    TextPrompts,
    TokenCount,
    TopCount,
    as_list,
    lacking,
)
from appliance.frontend.jobs import Ask, Job, JobBuilder, Named
from appliance.frontend.served import Served
from appliance.protocol.request import Scoring
from appliance.web.errors import invalid

T = TypeVar("T")
# One value for all prompts, or a list with one for each.
PerPrompt = Annotated[
    list[T], Field(max_length=limits.MAX_PROMPTS, fail_fast=True), BeforeValidator(as_list)
]


class SamplingParams(SamplingFields):
    model_config = ConfigDict(extra="forbid")  # Here an unknown name is a misspelt one.
    unsupported = lacking("json_schema regex ebnf structural_tag stop_regex")
    nullable = ("max_new_tokens",)

    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenCount = 0
    sampling_seed: Seed | None = None
    seed: Seed | None = None
    stream_interval: Annotated[int, Field(ge=1)] | None = None
    custom_params: dict[str, Any] = {}


class GenerateRequest(Body):
    unsupported = lacking(
        "input_embeds token_ids_logprob return_hidden_states return_routed_experts image_data "
        "video_data audio_data session_params custom_logit_processor background "
        "bootstrap_host bootstrap_port bootstrap_room",
        data_parallel_rank=(0,),
        routed_dp_rank=(0,),
    )

    text: TextPrompts = None
    input_ids: IdPrompts = None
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

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or isinstance((self.input_ids or [0])[0], list)

    def jobs(self, builder: JobBuilder, models: list[Served], max_length: int) -> list[Job]:
        field, given = self._source()
        _, prompts = builder.prompts(field, given)
        if self.return_text_in_logprobs:
            builder.encoder("return_text_in_logprobs")
        names = (
            "sampling_params return_logprob logprob_start_len top_logprobs_num extra_key cache_salt"
        )
        columns = [_spread(name, getattr(self, name), len(prompts)) for name in names.split()]
        columns.insert(0, _spread("lora_path", models, len(prompts)))
        if len({params.n for params in self.sampling_params}) > 1:
            raise invalid("sampling_params.n", "it must be equal across a batch")
        asks = []
        for prompt, model, params, scored, start, top, *salt in zip(prompts, *columns, strict=True):
            if scored and start > len(prompt):
                raise invalid(
                    "logprob_start_len", f"it is past the prompt's {len(prompt):,} tokens"
                )
            ask = Ask(
                model=model,
                prompt=Named(field, prompt),
                fields=params,
                max_tokens=Named("max_new_tokens", params.max_new_tokens),
                min_tokens=Named("min_new_tokens", params.min_new_tokens),
                default_tokens=None if "max_new_tokens" in params.model_fields_set else 128,
                seed=params.seed if params.sampling_seed is None else params.sampling_seed,
                scoring=Scoring(top, start if start >= 0 else None) if scored else None,
                echo=scored and start >= 0,
                salt=tuple(salt),
                priority=self.priority,
            )
            asks.append(ask)
        return builder.build(asks, max_length)

    def sample_ids(self, prompts: int, name: str) -> list[tuple[str, ...]]:
        """For each sample, prompt first: the id of its prompt, if that has one, then its own."""
        n, given = self.sampling_params[0].n, self.rid or [name]
        if len(given) == 1 and prompts > 1:
            return [(f"{given[0]}_{index}",) for index in range(prompts * n)]
        rids = _spread("rid", given, prompts)
        return [(rid, f"{rid}_{index}") if n > 1 else (rid,) for rid in rids for index in range(n)]

    def _source(self) -> tuple[str, Any]:
        if (self.text is None) == (self.input_ids is None):
            raise invalid("text", "give either text or input_ids")
        field, given = ("input_ids", self.input_ids) if self.text is None else ("text", self.text)
        first = given[0] if given and isinstance(given, list) else given
        if isinstance(first, str) != (field == "text"):
            kind = "a string" if field == "text" else "a list of token ids"
            raise invalid(field, f"give {kind}, or a list of those")
        return field, given


def _spread(field: str, values: list[T], prompts: int) -> list[T]:
    if len(values) not in (1, prompts):
        raise invalid(field, f"{len(values):,} values for {prompts:,} prompts")
    return values * prompts if len(values) == 1 else values
