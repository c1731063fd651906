"""From texts, ids or pairs of texts to jobs, and from their outputs to vectors."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from appliance.config.frontend import FrontendConfig
from appliance.config.model import EncoderSpec, Pooling
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.job import FieldValue, Job
from appliance.frontend.inputs.prompts import PromptProcessor, as_batch
from appliance.frontend.inputs.tokenizer import TOO_LONG, Segments
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.renderer import require_finished
from appliance.protocol.request import NO_SECOND_SEGMENT, Identity, Request, Sampling
from appliance.web.errors import ApiError, invalid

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
        if not model.pooling or purpose not in model.pooling.purposes:
            advice = "" if model.pooling or purpose != "embed" else "; or start with --is-embedding"
            raise invalid("model", f"it cannot {purpose}. {model.ability}{advice}")
        return model.pooling

    def build(
        self,
        model: SelectedModel,
        given: FieldValue,
        max_length: int,
        truncate: bool,
        query: str | None = None,
    ) -> list[Job]:
        """A job for each prompt. With a `query`, each text is the second of a pair."""
        field = given.field
        truncate_to = max_length if truncate or self._config.requests.auto_truncate else None
        jobs = []
        for index, prompt in enumerate(self._tokenize(given, query, truncate_to)):
            self._prompts.check_ids(field, prompt.ids)
            if not 0 < len(prompt.ids) <= max_length:
                message = (
                    f"{field} {index} has {len(prompt.ids):,} tokens, but the model takes 1 to "
                    f"{max_length:,}: shorten it, or pass `truncate: true`"
                )
                raise ApiError(400, message, field, TOO_LONG)
            jobs.append(self._job(model, prompt))
        return jobs

    def _tokenize(
        self, given: FieldValue, query: str | None, truncate_to: int | None
    ) -> list[Segments]:
        prompts = as_batch(given.field, given.value)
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
        spec = self._config.model.spec
        pooling = self._config.model.pooling
        assert pooling
        has_segments = isinstance(spec, EncoderSpec) and spec.num_token_types > 1
        needs_last_only = pooling.mode == "lasttoken" and not isinstance(spec, EncoderSpec)
        request = Request(
            id=0,
            prompt=prompt.ids,
            sampling=Sampling(max_tokens=0),
            identity=Identity(adapter=model.adapter),
            hidden_from=len(prompt.ids) - 1 if needs_last_only else 0,
            second_segment=prompt.second_start if has_segments else NO_SECOND_SEGMENT,
        )
        return Job(
            request=request,
            text_options=TextOptions(),
            model=model.name,
            hidden="all",
            hidden_size=spec.num_labels or spec.hidden_size,
            is_truncated=prompt.is_truncated,
        )


def vectors(
    generation: Generation,
    pooling: Pooling,
    dimensions: int | None = None,
    normalize: bool | None = None,
) -> NDArray[np.float32]:
    """The vector of each prompt, as [prompts, size].

    The engine pools each prefill chunk of a prompt, and this joins the chunks.
    """
    require_finished(generation)
    rows = []
    for choice in generation.choices:
        chunks = choice.hidden_states()[:, :dimensions]
        num_tokens = len(choice.request.prompt)
        match pooling.mode:
            case "max":
                rows.append(chunks.max(axis=0))
            case "mean":
                rows.append(chunks.sum(axis=0) / num_tokens)
            case "mean_sqrt_len_tokens":
                rows.append(chunks.sum(axis=0) / num_tokens**0.5)
            case "cls":
                rows.append(chunks[0])
            case _:
                rows.append(chunks[-1])
    table = np.array(rows, np.float32)
    if not np.isfinite(table).all():
        raise ApiError(500, "the model gave no finite value for this request")
    if normalize is None:
        normalize = pooling.normalizes
    if normalize:
        table /= np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-12)
    return table
