"""From texts, ids or pairs of texts to jobs, and from their outputs to vectors."""

from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from appliance.config.frontend import FrontendConfig
from appliance.config.model import EncoderSpec, Pooling
from appliance.frontend.api.pooling.causal_reranker import rerank_prompts
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.job import FieldValue, Job
from appliance.frontend.inputs.prompts import PromptProcessor, as_batch
from appliance.frontend.inputs.tokenizer import Segments
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.renderer import require_finished
from appliance.protocol.request import (
    NO_SECOND_SEGMENT,
    Identity,
    LogprobOptions,
    Request,
    Sampling,
)
from appliance.web.errors import ApiError, invalid, too_long

Purpose = Literal["embed", "classify", "rerank"]


class PoolingJobs:
    """Validates the prompts of a call to a pooling model, and makes a job of each."""

    def __init__(self, config: FrontendConfig, prompts: PromptProcessor) -> None:
        self._config = config
        self._prompts = prompts

    @property
    def encode_purpose(self) -> Purpose:
        """What SGLang's /encode does: a model with a classifier head gives its scores."""
        pooling = self._config.model.pooling
        return "classify" if pooling and pooling.labels else "embed"

    def require(self, purpose: Purpose) -> Pooling:
        """The model's pooling. Raises 400 if the model cannot serve that purpose."""
        model = self._config.model
        pooling = model.pooling or model.causal_reranking
        if not pooling or purpose not in pooling.purposes:
            advice = "" if model.pooling or purpose != "embed" else "; or start with --is-embedding"
            raise invalid("model", f"it cannot {purpose}. {model.ability}{advice}")
        return pooling

    def build(
        self,
        model: SelectedModel,
        given: FieldValue,
        max_length: int,
        truncate: bool,
        query: str | list[str] | None = None,
        instruction: str | None = None,
    ) -> list[Job]:
        """A job for each prompt. With a `query` for all or for each, a text is a pair's second."""
        field = given.field
        truncate_to = max_length if truncate or self._config.requests.auto_truncate else None
        if isinstance(query, list):
            self._prompts.encoder(field).check_characters(field, sum(map(len, query + given.value)))
            prompts = [
                prompt
                for first, second in zip(query, given.value, strict=True)
                for prompt in self._tokenize(
                    FieldValue(field, second), first, instruction, truncate_to
                )
            ]
        else:
            prompts = self._tokenize(given, query, instruction, truncate_to)
        jobs = []
        for index, prompt in enumerate(prompts):
            self._prompts.check_ids(field, prompt.ids)
            if not prompt.ids:
                raise invalid(field, f"{field} {index} has 0 tokens")
            if len(prompt.ids) > max_length:
                message = (
                    f"{field} {index} has {len(prompt.ids):,} tokens, but the model takes 1 to "
                    f"{max_length:,}: shorten it, or pass `truncate: true`"
                )
                raise too_long(field, message, limit=max_length, num_tokens=len(prompt.ids))
            jobs.append(self._job(model, prompt))
        return jobs

    def _tokenize(
        self, given: FieldValue, query: str | None, instruction: str | None, truncate_to: int | None
    ) -> list[Segments]:
        prompts = as_batch(given.field, given.value)
        if self._config.model.causal_reranking:
            assert query is not None
            return rerank_prompts(
                self._prompts.encoder(given.field),
                given.field,
                prompts,
                query=query,
                instruction=instruction,
                truncate_to=truncate_to,
            )
        if isinstance(prompts[0], list):
            return [
                Segments(
                    ids=ids[:truncate_to],
                    second_start=NO_SECOND_SEGMENT,
                    is_truncated=truncate_to is not None and len(ids) > truncate_to,
                )
                for ids in prompts
            ]
        texts = [*map(self._as_model_input, prompts)]
        if query is not None:
            query = self._as_model_input(query)
        encoder = self._prompts.encoder(given.field)
        return encoder.encode_segments(given.field, texts, query, truncate_to)

    def _as_model_input(self, text: str) -> str:
        pooling = self._config.model.pooling
        assert pooling
        text = pooling.prefix + text
        return text.lower() if pooling.lowercases else text

    def _job(self, model: SelectedModel, prompt: Segments) -> Job:
        info = self._config.model
        request = Request(
            id=0,
            prompt=prompt.ids,
            sampling=Sampling(max_tokens=0),
            identity=Identity(adapter=model.adapter),
        )
        job = Job(
            request=request,
            text_options=TextOptions(),
            model=model.name,
            prices=model.prices,
            is_truncated=prompt.is_truncated,
        )
        pooling = info.pooling or info.causal_reranking
        assert pooling
        if pooling.verdict_ids:
            return job.with_request(logprob_options=LogprobOptions(ids=pooling.verdict_ids))
        spec = info.spec
        has_segments = isinstance(spec, EncoderSpec) and spec.num_token_types > 1
        needs_last_only = pooling.mode == "lasttoken" and not isinstance(spec, EncoderSpec)
        return replace(job, hidden="all", hidden_size=info.vector_size).with_request(
            hidden_from=len(prompt.ids) - 1 if needs_last_only else 0,
            second_segment=prompt.second_start if has_segments else NO_SECOND_SEGMENT,
        )


def vectors(
    generation: Generation,
    pooling: Pooling,
    dimensions: int | None = None,
    normalize: bool | None = None,
) -> NDArray[np.float32]:
    """The vector of each prompt, as [prompts, size]."""
    require_finished(generation)
    table = np.array(
        [_vector(choice, pooling)[:dimensions] for choice in generation.choices], np.float32
    )
    if not np.isfinite(table).all():
        raise ApiError(500, "the model gave no finite value for this request")
    if normalize is None:
        normalize = pooling.normalizes
    if normalize:
        table /= np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-12)
    return table


def _vector(choice: Choice, pooling: Pooling) -> NDArray[np.float32]:
    """A decoder's engine pools each prefill chunk of a prompt, and this joins the chunks."""
    if pooling.verdict_ids:
        assert choice.next_token_logprobs
        no, yes = choice.next_token_logprobs.requested_logprobs
        return np.array([yes - no], np.float32)
    chunks = choice.hidden_states()
    num_tokens = len(choice.request.prompt)
    match pooling.mode if pooling.is_chunked else "lasttoken":
        case "max":
            vector = chunks.max(axis=0)
        case "mean":
            vector = chunks.sum(axis=0) / num_tokens
        case "mean_sqrt_len_tokens":
            vector = chunks.sum(axis=0) / num_tokens**0.5
        case "cls":
            vector = chunks[0]
        case _:
            vector = chunks[-1]
    return np.asarray(vector, np.float32)
