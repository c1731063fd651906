"""Fits a prompt and its output into the most tokens that a request may have."""

from dataclasses import dataclass

from appliance.frontend.inputs.job import JobSpec
from appliance.web.errors import too_long

_ADVICE = "or start with --allow-auto-truncate"


@dataclass(frozen=True, slots=True)
class ContextLimit:
    """The limit on one request's prompt and output together."""

    max_length: int
    name: str  # Of what sets it: the context, or a smaller KV pool.
    auto_truncate: bool

    def fit_prompt(self, spec: JobSpec, prompt: list[int], has_media: bool) -> list[int]:
        """The prompt, with its end cut if it is too long and may be cut. Otherwise raises 400."""
        needs_output = spec.max_tokens.value != 0
        max_prompt_length = self.max_length - 1 if needs_output else self.max_length
        if len(prompt) <= max_prompt_length:
            return prompt
        if self.auto_truncate and spec.may_truncate and max_prompt_length and not has_media:
            return prompt[:max_prompt_length]
        message = (
            f"{spec.prompt.field} has {len(prompt):,} tokens but the {self.name} holds "
            f"{self.max_length:,}, output included: shorten it"
        )
        if has_media:
            message += ", or send less media"
        elif not self.auto_truncate:
            message += f", {_ADVICE}"
        raise too_long(spec.prompt.field, message, limit=self.max_length, num_tokens=len(prompt))

    def fit_max_tokens(self, spec: JobSpec, prompt_length: int) -> int:
        """The `max_tokens` after such a prompt. Raises 400 if the request names too many."""
        available = self.max_length - prompt_length
        wanted: int | None = spec.max_tokens.value
        if wanted is None:
            default = spec.default_max_tokens
            return available if default is None else min(default, available)
        if wanted > available and not (self.auto_truncate or spec.may_shorten_output):
            message = (
                f"{spec.max_tokens.field} is {wanted:,} and the prompt has {prompt_length:,} "
                f"tokens, but the {self.name} holds {self.max_length:,}: "
                f"ask for {available:,} or fewer, {_ADVICE}"
            )
            raise too_long(spec.max_tokens.field, message, limit=self.max_length)
        return min(wanted, available)
