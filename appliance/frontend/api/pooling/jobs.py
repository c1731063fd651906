"""From texts, ids or pairs of texts to jobs, and from their outputs to vectors."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from appliance.config.frontend import FrontendConfig
from appliance.config.model import EncoderSpec, Pooling
from appliance.frontend.generation.generation import Generation
from appliance.frontend.inputs.job import FieldValue, Job
from appliance.frontend.inputs.job_builder import JobBuilder
from appliance.frontend.inputs.tokenizer import Segments
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.renderer import require_finished
from appliance.protocol.request import NO_SECOND_SEGMENT, Identity, Request, Sampling
from appliance.web.errors import ApiError, invalid

Purpose = Literal["embed", "classify", "rerank"]


class PoolingJobs:
    def __init__(self, config: FrontendConfig, builder: JobBuilder) -> None:
        self._config = config
        self._builder = builder

    def require(self, purpose: Purpose) -> Pooling:
        model = self._config.model
        if not model.pooling or purpose not in model.pooling.purposes:
            fix = "" if model.pooling or purpose != "embed" else "; or start with --is-embedding"
            raise invalid("model", f"it cannot {purpose}. {model.ability}{fix}")
        return model.pooling

    def build(
        self,
        model: SelectedModel,
        given: FieldValue,
        max_length: int,
        truncate: bool,
        query: str | None = None,
    ) -> list[Job]:
        """With a `query`, each text is the second of a pair."""
        (field, value), spec, pooling = given, self._config.model.spec, self._config.model.pooling
        assert pooling
        prompts = self._builder.listed(field, value)
        cut = max_length if truncate or self._config.requests.auto_truncate else None
        if isinstance(prompts[0], list):
            encoded = [
                Segments(ids[:cut], NO_SECOND_SEGMENT, bool(cut and ids[cut:])) for ids in prompts
            ]
        else:
            encoded = self._encode(field, prompts, query, cut, pooling)
        has_segments = isinstance(spec, EncoderSpec) and spec.num_token_types > 1
        is_last_only = pooling.mode == "lasttoken" and not isinstance(spec, EncoderSpec)
        jobs = []
        for index, (ids, second, is_truncated) in enumerate(encoded):
            self._builder.check_ids(field, ids)
            if not 0 < len(ids) <= max_length:
                message = (
                    f"{field} {index} has {len(ids):,} tokens, but the model takes 1 to "
                    f"{max_length:,}: shorten it, or pass `truncate: true`"
                )
                raise ApiError(400, message, field, "context_length_exceeded")
            request = Request(
                0,
                ids,
                Sampling(max_tokens=0),
                identity=Identity(adapter=model.adapter),
                hidden_from=len(ids) - 1 if is_last_only else 0,
                second_segment=second if has_segments else NO_SECOND_SEGMENT,
            )
            size = spec.num_labels or spec.hidden_size
            jobs.append(
                Job(
                    request,
                    TextOptions(),
                    model.name,
                    hidden="all",
                    hidden_size=size,
                    is_truncated=is_truncated,
                )
            )
        return jobs

    def _encode(
        self, field: str, texts: list[str], query: str | None, cut: int | None, pooling: Pooling
    ) -> list[Segments]:
        def prepared(text: str) -> str:
            return (pooling.prefix + text).lower() if pooling.lowercases else pooling.prefix + text

        first = None if query is None else prepared(query)
        encoder = self._builder.encoder(field)
        return encoder.encode_segments(field, [*map(prepared, texts)], first, cut)


def vectors(
    generation: Generation,
    pooling: Pooling,
    dimensions: int | None = None,
    normalize: bool | None = None,
) -> NDArray[np.float32]:
    """[prompts, size]. The engine pools each chunk of a prompt, and this joins them."""
    require_finished(generation)
    rows = []
    for choice in generation.choices:
        chunks, count = choice.hidden_states()[:, :dimensions], len(choice.request.prompt)
        match pooling.mode:
            case "max":
                rows.append(chunks.max(axis=0))
            case "mean" | "mean_sqrt_len_tokens":
                rows.append(chunks.sum(axis=0) / (count if pooling.mode == "mean" else count**0.5))
            case _:
                rows.append(chunks[0 if pooling.mode == "cls" else -1])
    table = np.array(rows, np.float32)
    if not np.isfinite(table).all():
        raise ApiError(500, "the model gave no finite value for this request")
    if pooling.normalizes if normalize is None else normalize:
        table /= np.linalg.norm(table, axis=1, keepdims=True).clip(min=1e-12)
    return table
