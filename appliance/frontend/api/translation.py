"""The base of the APIs that are translated to a chat request: Messages and Responses."""

from typing import Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.known_fields import CHAT_FIELDS, SYNONYMS

# Ours and SGLang's, which these APIs take beside their own fields.
_EXTRA_FIELDS = (
    "top_k min_p seed stop stop_regex stop_token_ids min_tokens ignore_eos logit_bias "
    "allowed_token_ids bad_words "
    "frequency_penalty presence_penalty repetition_penalty chat_template_kwargs thinking_budget "
    "custom_params no_stop_trim skip_special_tokens spaces_between_special_tokens "
    "add_generation_prompt json_schema regex ebnf structural_tag guided_json guided_regex "
    "guided_choice guided_grammar grammar structured_outputs "
    "lora_path priority cache_salt extra_key rid data_parallel_rank routed_dp_rank "
    "bootstrap_host bootstrap_port bootstrap_room"
)


class TranslatedRequest(Body):
    """The body of an API that is answered as a chat request."""

    synonyms = SYNONYMS
    unsupported = CHAT_FIELDS
    forwarded = frozenset(_EXTRA_FIELDS.split())

    chat_fields: SkipJsonSchema[dict[str, Any]] = Field({}, exclude=True)

    @classmethod
    def _arrange(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Keeps the fields of a chat request as they came: that request validates them."""
        chat_fields = {name: value for name, value in fields.items() if name in cls.forwarded}
        return fields | {"chat_fields": chat_fields}
