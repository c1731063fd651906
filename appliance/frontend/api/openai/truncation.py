"""Drops a conversation's oldest turns until its prompt fits."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.messages import Message
from appliance.frontend.inputs.job import FieldValue
from appliance.frontend.inputs.media.processors.base import ProcessedMedia
from appliance.frontend.inputs.media.sources import MediaInput
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.web.errors import TOO_LONG, ApiError

_INSTRUCTING_ROLES = "system", "developer"
_USUAL_REPLY_TOKENS = 1024
_GUESSES = 4  # By interpolation, which is usually right. Then bisection bounds the cost.
_MESSAGE_CHARACTERS = 16  # About what a template adds to each.


class TruncatedPrompt(NamedTuple):
    """The prompt of a conversation's instructions and newest turns."""

    prompt: FieldValue
    media: list[ProcessedMedia]
    num_dropped_messages: int


def truncate_history(
    body: ChatRequest, media: list[ProcessedMedia], budget: int, prompts: PromptProcessor
) -> TruncatedPrompt:
    """The prompt with as many turns as fit `budget` tokens. The last is kept in any case."""
    items = iter(media)
    media_by_message = [
        [next(items) for part in message.content if isinstance(part, MediaInput)]
        for message in body.messages
    ]

    @lru_cache(maxsize=2)  # The one that is chosen is usually among the last to be counted.
    def render(start: int) -> TruncatedPrompt:
        kept = _kept_from(body.messages, start)
        shorter = body.model_copy(update={"messages": [body.messages[i] for i in kept]})
        kept_media = [item for i in kept for item in media_by_message[i]]
        return TruncatedPrompt(
            shorter.to_prompt(prompts), kept_media, len(body.messages) - len(kept)
        )

    def count_tokens(start: int) -> int | None:
        try:
            truncated = render(start)
        except ApiError as error:
            if error.code != TOO_LONG:
                raise
            return None
        return len(prompts.expand_media(truncated.prompt, truncated.media).tokens)

    return render(earliest_start(body.messages, count_tokens, budget))


def tokens_for_reply(max_tokens: int | None, max_length: int) -> int:
    """The tokens that truncation keeps free for the reply."""
    if max_tokens is None:
        return min(_USUAL_REPLY_TOKENS, max_length // 4)
    return min(max_tokens, max_length // 2)


def _kept_from(messages: Sequence[Message], start: int) -> list[int]:
    """The indices of the messages that remain if the history begins at `start`."""
    instructions = [i for i in range(start) if messages[i].role in _INSTRUCTING_ROLES]
    return [*instructions, *range(start, len(messages))]


def earliest_start(
    messages: Sequence[Message], count_tokens: Callable[[int], int | None], budget: int
) -> int:
    """The first start of a turn from which the prompt fits the budget, or else the last one.

    `count_tokens` measures the prompt from a start, and gives None if it is too long to count.
    """
    long_tokens = count_tokens(0)
    if long_tokens is not None and long_tokens <= budget:
        return 0
    starts = _turn_starts(messages)
    # The search narrows these two indices of `starts`.
    too_long = 0
    fitting = len(starts) - 1
    fitting_tokens = count_tokens(starts[fitting]) if fitting else None
    if fitting_tokens is None or fitting_tokens > budget:
        return starts[fitting]
    offsets = [0, *accumulate(map(_characters, messages))]
    dropped_characters = [offsets[start] for start in starts]
    guesses_left = _GUESSES
    while fitting - too_long > 1:
        middle = (too_long + fitting) // 2
        if guesses_left and long_tokens is not None:
            guesses_left -= 1
            share = (long_tokens - budget) / (long_tokens - fitting_tokens)
            target = dropped_characters[too_long] + share * (
                dropped_characters[fitting] - dropped_characters[too_long]
            )
            middle = bisect_left(dropped_characters, target, too_long + 1, fitting - 1)
        tokens = count_tokens(starts[middle])
        if tokens is not None and tokens <= budget:
            fitting = middle
            fitting_tokens = tokens
        else:
            too_long = middle
            long_tokens = tokens
    return starts[fitting]


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    """0, and the index of each later user message that parts no tool call from its results."""
    starts = [0]
    callers: dict[str | None, int] = {}  # Message indices, by call id. None has the latest.
    has_history = False
    for index, message in enumerate(messages):
        if message.role == "user" and has_history and not message.shares_turn:
            starts.append(index)
        for call in message.tool_calls:
            callers[call.id] = callers[None] = index
        if message.role in ("tool", "function") and callers:
            caller = callers.get(message.tool_call_id, callers[None])
            while starts[-1] > caller:
                starts.pop()
        has_history = has_history or message.role not in _INSTRUCTING_ROLES
    return starts


def _characters(message: Message) -> int:
    calls = sum(len(str(call.function.arguments)) for call in message.tool_calls)
    return _MESSAGE_CHARACTERS + len(message.text()) + calls
