"""The logprobs of chat and text completions: what a request asks for, and their three shapes."""

from collections.abc import Sequence
from typing import Any

from appliance.frontend.api.openai.common import OpenAIRequest
from appliance.frontend.generation.choice import Choice
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.protocol.output import TokenLogprobs
from appliance.protocol.request import LogprobOptions
from appliance.web.errors import invalid


class Logprobs:
    """One request's logprobs. `num_top` is its alternatives for each output, if it wants any."""

    def __init__(self, body: OpenAIRequest, num_top: int | None, prompts: PromptProcessor) -> None:
        self.is_wanted = num_top is not None
        self._body = body
        self._num_top = num_top or 0
        self._prompts = prompts
        self._vocabulary = prompts.encoder("prompt").vocabulary

    def options(self, *, echoes_prompt: bool) -> LogprobOptions | None:
        """What the engine must report. Raises 400 if the request's fields do not go together."""
        body = self._body
        self._prompts.check_ids("logprob_token_ids", body.logprob_token_ids)
        if body.logprob_token_ids and not self.is_wanted:
            raise invalid("logprob_token_ids", "it needs `logprobs`")
        wants_prompt = body.prompt_logprobs is not None
        if wants_prompt and body.stream:
            raise invalid("prompt_logprobs", "a stream has no place for them: leave one out")
        if not (self.is_wanted or wants_prompt):
            return None
        return LogprobOptions(
            top=max(self._num_top, body.prompt_logprobs or 0),
            prompt_from=0 if wants_prompt or echoes_prompt else None,
            ids=tuple(body.logprob_token_ids),
            with_ranks=wants_prompt,
        )

    def for_chat(self, tokens: list[int], entries: list[TokenLogprobs]) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            data = list(self._vocabulary.bytes_of(token))
            return {"token": self._label(token), "logprob": logprob, "bytes": data}

        content = [
            described(token, entry.logprob)
            | {"top_logprobs": [described(*pair) for pair in self._alternatives(token, entry)]}
            for token, entry in zip(tokens, entries, strict=True)
        ]
        return {"content": content}

    def for_text(
        self, tokens: list[int], entries: Sequence[TokenLogprobs | None], offsets: list[int]
    ) -> dict[str, Any]:
        def top(token: int, entry: TokenLogprobs) -> dict[str, float]:
            by_label: dict[str, float] = {}
            for each, logprob in self._alternatives(token, entry):
                by_label.setdefault(self._label(each), logprob)  # Two tokens may read alike.
            return by_label | {self._label(token): entry.logprob}

        return {
            "tokens": [*map(self._label, tokens)],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [e and top(t, e) for t, e in zip(tokens, entries, strict=True)],
            "text_offset": offsets,
        }

    def prompt_fields(self, choice: Choice) -> dict[str, Any]:
        """vLLM's `prompt_logprobs`, which only a full reply has."""
        num_top = self._body.prompt_logprobs
        if num_top is None:
            return {} if self._body.stream else {"prompt_logprobs": None}

        def by_id(token: int, entry: TokenLogprobs) -> dict[str, Any]:
            top = zip(entry.top_ids, entry.top_logprobs, range(1, num_top + 1), strict=False)
            return {
                str(each): {"logprob": logprob, "rank": rank, "decoded_token": self._label(each)}
                for each, logprob, rank in [(token, entry.logprob, entry.rank), *top]
            }

        entries = map(by_id, choice.request.prompt[1:], choice.first_sample.prompt_logprobs)
        return {"prompt_logprobs": [None, *entries]}

    def _alternatives(self, token: int, entry: TokenLogprobs) -> list[tuple[int, float]]:
        if ids := self._body.logprob_token_ids:
            requested = dict(zip(ids, entry.requested_logprobs, strict=True))
            return [*({token: entry.logprob} | requested).items()]
        return [*zip(entry.top_ids, entry.top_logprobs, strict=True)][: self._num_top]

    def _label(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._vocabulary.label(token)
