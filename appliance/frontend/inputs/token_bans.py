"""From `allowed_token_ids` and `bad_words` to what the sampler takes."""

from msgspec.structs import replace

from appliance.frontend.inputs.fields import SamplingFields
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.protocol.request import MAX_BANNED_LENGTH, Sampling
from appliance.web.errors import invalid


def with_bans(
    sampling: Sampling, fields: SamplingFields, prompts: PromptProcessor, sampled_ids: int
) -> Sampling:
    """Raises 400 if they are invalid, or plainly leave no token."""
    if not (fields.allowed_token_ids or fields.bad_words):
        return sampling
    prompts.check_ids("allowed_token_ids", fields.allowed_token_ids)
    sequences = _spellings(fields.bad_words, prompts) if fields.bad_words else set()
    allowed = {i for i in fields.allowed_token_ids if i < sampled_ids and (i,) not in sequences}
    if fields.allowed_token_ids and not allowed:
        raise invalid("allowed_token_ids", "each is a bad word, or has no text: allow another")
    return replace(
        sampling, allowed_ids=tuple(sorted(allowed)), banned_sequences=tuple(sorted(sequences))
    )


def _spellings(words: list[str], prompts: PromptProcessor) -> set[tuple[int, ...]]:
    """The tokens of each word: as it begins a text, and after a space."""
    stripped = [word.lstrip() or word for word in words]
    if not all(stripped):
        raise invalid("bad_words", "one of them is empty")
    texts = [*stripped, *(f" {word}" for word in stripped)]
    spellings = prompts.encoder("bad_words").encode(texts, add_special=False, field="bad_words")
    for ids in spellings:
        prompts.check_ids("bad_words", ids)
        if len(ids) > MAX_BANNED_LENGTH:
            message = f"one has {len(ids):,} tokens, but the limit is {MAX_BANNED_LENGTH}"
            raise invalid("bad_words", message)
    return {tuple(ids) for ids in spellings if ids}
