"""The reply of /generate, in full or as a stream."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from appliance.config.frontend import RequestConfig
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.outputs.renderer import Delta, Renderer, StreamCursor
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.protocol.output import FinishReason, TokenLogprobs
from appliance.protocol.request import LogprobOptions

_LogprobLists = dict[str, list[Any]]  # By their key in `meta_info`.


class GenerateRenderer(Renderer):
    """Renders each choice with its `meta_info`. A stream repeats all so far, unless incremental."""

    def __init__(
        self, config: RequestConfig, ids: list[str], is_list: bool, vocabulary: Vocabulary | None
    ) -> None:
        """With a `vocabulary`, each logprob comes with its token's text."""
        self._config = config
        self._ids = ids
        self._is_list = is_list
        self._vocabulary = vocabulary
        self._cursors: defaultdict[int, StreamCursor] = defaultdict(StreamCursor)
        self._logprobs_so_far: dict[int, _LogprobLists] = {}  # By choice.

    def full_reply(self, generation: Generation) -> object:
        replies = [
            self._reply(generation, choice, cumulative=True) for choice in generation.choices
        ]
        return replies if self._is_list else replies[0]

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        reply = self._reply(generation, choice, cumulative=not self._config.incremental_streaming)
        if self._is_list:
            reply["index"] = choice.index
        return (reply,)

    def _reply(self, generation: Generation, choice: Choice, cumulative: bool) -> dict[str, Any]:
        new = self._cursors[choice.index].advance(choice)
        meta: dict[str, Any] = {
            "id": self._ids[choice.index],
            "finish_reason": _finish_reason(choice) if choice.finish_reason else None,
            "prompt_tokens": len(choice.request.prompt),
            "completion_tokens": len(choice.tokens),
            "cached_tokens": choice.cached_tokens,
            **choice.weight_version_fields(),
        }
        if choice.parser:
            meta["reasoning_tokens"] = choice.num_reasoning_tokens
        if choice.finish_reason:
            meta |= self._final_meta(generation, choice)
        if choice.request.logprob_options:
            lists = self._new_logprobs(choice, new, choice.request.logprob_options)
            meta |= self._accumulate(choice, lists) if cumulative else lists
        output_ids = choice.tokens if cumulative else choice.tokens[new.token_range]
        if not choice.text_stream:  # There is no tokenizer.
            return {"output_ids": output_ids, "meta_info": meta}
        text = choice.text if cumulative else new.text
        return {"text": text, "output_ids": output_ids, "meta_info": meta}

    def _final_meta(self, generation: Generation, choice: Choice) -> dict[str, Any]:
        meta: dict[str, Any] = {
            "dp_rank": choice.replica,
            "e2e_latency": time.monotonic() - generation.call.exchange.arrived_at,
            "timings": generation.timings(),
            "num_retractions": choice.num_preemptions,
            **choice.routed_experts_fields(),
        }
        if self._config.speculates:
            meta |= _speculation_counts(choice)
        if choice.job.hidden == "all":  # The prompt's as one entry, then one for each decode step.
            states = choice.hidden_states()
            length = len(choice.request.prompt)
            meta["hidden_states"] = [states[:length].tolist(), *states[length:].tolist()]
        return meta

    def _accumulate(self, choice: Choice, lists: _LogprobLists) -> _LogprobLists:
        so_far = self._logprobs_so_far.setdefault(choice.index, {key: [] for key in lists})
        for key, entries in lists.items():
            so_far[key] += entries
        return so_far

    def _new_logprobs(self, choice: Choice, new: Delta, options: LogprobOptions) -> _LogprobLists:
        has_prompt = new.is_first and options.prompt_from is not None
        prompt = choice.request.prompt[options.prompt_from :] if has_prompt else []
        prompt_entries = [None, *choice.first_sample.prompt_logprobs] if prompt else []
        lists = self._lists("input", prompt, prompt_entries, options)
        tokens = choice.tokens[new.token_range]
        lists |= self._lists("output", tokens, choice.logprobs[new.token_range], options)
        if options.ids and choice.next_token_logprobs:  # Given even where no token is sampled.
            requested = self._requested(choice.next_token_logprobs, options)
            lists["output_token_ids_logprobs"].append(requested)
        if choice.job.is_decode_only:  # The gateway puts the prefill worker's first.
            lists["input_token_logprobs"] = []
        return lists

    def _lists(
        self,
        side: str,
        tokens: list[int],
        entries: Sequence[TokenLogprobs | None],
        options: LogprobOptions,
    ) -> _LogprobLists:
        """The lists of the "input" or the "output". A prompt's first token has no logprob."""
        lists: _LogprobLists = {}
        lists[f"{side}_token_logprobs"] = [
            self._triple(entry.logprob if entry else None, token)
            for token, entry in zip(tokens, entries, strict=False)  # An abort cuts entries short.
        ]
        if options.top:
            lists[f"{side}_top_logprobs"] = [
                [*map(self._triple, entry.top_logprobs, entry.top_ids)] if entry else None
                for entry in entries
            ]
        if options.ids:
            lists[f"{side}_token_ids_logprobs"] = [
                self._requested(entry, options) if entry else None for entry in entries
            ]
        return lists

    def _requested(self, entry: TokenLogprobs, options: LogprobOptions) -> list[Any]:
        return [*map(self._triple, entry.requested_logprobs, options.ids)]

    def _triple(self, logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        """SGLang's form of one logprob: the value, the token's id, and its text."""
        return logprob, token, self._vocabulary.label(token) if self._vocabulary else None


def _speculation_counts(choice: Choice) -> dict[str, float]:
    """SGLang's counts of drafts. Each step after the first token verifies, with drafts or not."""
    num_accepted = choice.num_accepted_drafts
    num_steps = max(len(choice.tokens) - 1 - num_accepted, 0)
    return {
        "spec_verify_ct": num_steps,
        "spec_accept_length": 1 + num_accepted / (num_steps or 1),
        "spec_accept_rate": num_accepted / (choice.num_draft_tokens or 1),
        "spec_num_correct_drafts": num_accepted,
        "spec_num_proposed_drafts": choice.num_draft_tokens,
    }


def _finish_reason(choice: Choice) -> dict[str, Any]:
    if choice.finish_reason is FinishReason.STOP:
        return {"type": "stop", "matched": choice.matched_stop}
    if choice.finish_reason is FinishReason.LENGTH:
        return {"type": "length", "length": len(choice.tokens)}
    return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
