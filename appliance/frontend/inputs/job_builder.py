"""From a route's fields to a checked job: nothing else reaches the engine."""

import dataclasses
import hashlib
from collections.abc import Sequence
from types import GenericAlias
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, ValidationError, convert
from msgspec.json import encode
from msgspec.structs import replace

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.constraints.reply import reply_grammar
from appliance.frontend.inputs.constraints.tags import OutputGrammar
from appliance.frontend.inputs.conversation import ChatPromptBuilder
from appliance.frontend.inputs.fields import SamplingDefaults, SamplingFields
from appliance.frontend.inputs.job import FieldValue, Job, JobSpec
from appliance.frontend.inputs.media.placeholders import ExpandedPrompt, expand_placeholders
from appliance.frontend.inputs.media.processor import ProcessedMedia
from appliance.frontend.inputs.seeds import Seeds
from appliance.frontend.inputs.size_checks import check_sizes
from appliance.frontend.inputs.tokenizer import TOO_LONG, TextEncoder
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.model_formats import ModelFormats
from appliance.frontend.outputs.parsers.message import ParserConfig, ReasoningStart
from appliance.frontend.outputs.stop_patterns import StopPatterns
from appliance.protocol.request import Constraint, Identity, Request, Sampling
from appliance.web.errors import ApiError, invalid

_GREEDY_BELOW = 1e-6
_LARGEST = 1e9  # Of a bias, a temperature or a penalty's inverse: float32 stays finite.


class _Shared(NamedTuple):
    """What the prompts of a batch often have in common."""

    settings: dict[str, Any]
    text: TextOptions
    grammar: OutputGrammar | None
    constraint: Constraint | None


class JobBuilder:
    def __init__(self, config: FrontendConfig, seeds: Seeds) -> None:
        self._config = config.requests
        self._model = config.model
        self.hidden_size = config.model.spec.hidden_size
        spec = config.model.spec
        moe = config.model.decoder.moe if config.model.decoder else None
        self._experts_per_token = spec.num_layers * moe.top_k if moe else 0
        self._checked_ids = GenericAlias(list, Annotated[int, Meta(ge=0, lt=spec.vocab_size)])
        self._turn_end = config.text.turn_end if config.text else ""
        self._encoder = self._prompter = None
        if config.text:
            self._encoder = TextEncoder(config.text, config.model.context_length)
            formats = ModelFormats(config.text, config.model, self._encoder.vocabulary)
            self._prompter = ChatPromptBuilder(config.text, self._encoder, formats)
        self._defaults = SamplingDefaults(**config.model.sampling_defaults)
        self._seeds = seeds

    def encoder(self, field: str) -> TextEncoder:
        if self._encoder is None:
            raise invalid(
                field, "there is no tokenizer (--skip-tokenizer-init): send input_ids to /generate"
            )
        return self._encoder

    def prompter(self, field: str) -> ChatPromptBuilder:
        self._check_generates()
        self.encoder(field)
        assert self._prompter
        return self._prompter

    def check_length(self, field: str, characters: int) -> None:
        """Refuses text that cannot fit, without the cost of tokenizing it."""
        context = self._model.context_length
        if characters > context * self.encoder(field).longest_token:
            message = f"{characters:,} characters cannot fit a context of {context:,} tokens"
            raise ApiError(400, f"{field}: {message}: shorten it", field, TOO_LONG)

    def prompts(
        self, field: str, given: Any, add_special: bool = True
    ) -> tuple[list[Any], list[list[int]]]:
        """Returns the prompts as given, and as ids."""
        prompts = self.listed(field, given)
        if isinstance(prompts[0], list):
            return prompts, prompts
        encoder, texts = self.encoder(field), prompts
        if self._config.auto_truncate:
            texts = [encoder.leading(text, self._model.context_length) for text in prompts]
        else:
            self.check_length(field, max(map(len, prompts)))
        return prompts, encoder.encode(texts, add_special, field)

    def listed(self, field: str, given: Any) -> list[Any]:
        """Takes text, ids, or a list of either."""
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_batch else [given]
        if len(prompts) > limits.MAX_PROMPTS:
            raise invalid(
                field, f"{len(prompts):,} prompts, but the limit is {limits.MAX_PROMPTS:,}"
            )
        kinds = set(map(type, prompts))
        if kinds not in ({str}, {list}):
            raise invalid(field, "give text, token ids, or a list of one of the two")
        if not all(prompts):
            raise invalid(field, "a prompt is empty")
        return prompts

    def build(self, asks: list[JobSpec], max_length: int) -> list[Job]:
        if (total := sum(ask.fields.n for ask in asks)) > limits.MAX_SEQUENCES:
            raise invalid("n", f"{total:,} sequences, but the limit is {limits.MAX_SEQUENCES:,}")
        if total > 1 and asks[0].turn:
            raise invalid("session_params", "a session takes one prompt at a time, with n = 1")
        self._check_generates()
        if not self._config.returns_hidden_states and any(ask.hidden != "none" for ask in asks):
            raise invalid("return_hidden_states", "start with --enable-return-hidden-states")
        if not self._config.returns_routed_experts and any(
            ask.returns_routed_experts for ask in asks
        ):
            raise invalid("return_routed_experts", "start with --enable-return-routed-experts")
        shared: dict[tuple[int, ReasoningStart], _Shared] = {}
        patterns: dict[tuple[str, ...], StopPatterns] = {}
        jobs = []
        for ask in asks:
            filled = self.fill(ask.prompt, ask.media)
            prompt, max_tokens, is_truncated = self._fit(ask, filled, max_length)
            self.check_ids(ask.prompt.field, prompt)
            parser_config = ask.parser_config or self._raw_reading(ask, prompt)
            if (key := (id(ask.fields), parser_config.start)) not in shared:
                shared[key] = self._share(ask, parser_config, patterns)
            job = self._job(
                ask, filled._replace(tokens=prompt), max_tokens, shared[key], parser_config
            )
            jobs.append(dataclasses.replace(job, is_truncated=True) if is_truncated else job)
        check_sizes(asks, jobs)
        return jobs

    def fill(self, prompt: FieldValue, media: Sequence[ProcessedMedia]) -> ExpandedPrompt:
        if not self._model.media:
            return ExpandedPrompt(prompt.value)
        return expand_placeholders(
            *prompt, media, self.encoder(prompt.field), self._model.spec.vocab_size
        )

    def check_ids(self, field: str, ids: list[Any]) -> None:
        size = self._model.spec.vocab_size
        try:
            convert(ids, self._checked_ids)
        except ValidationError:
            wrong = repr(next(i for i in ids if type(i) is not int or not 0 <= i < size))
            raise invalid(field, f"{wrong[:40]} is not a token id from 0 to {size - 1:,}") from None

    def _check_generates(self) -> None:
        if self._model.pooling:
            raise invalid("model", f"it cannot generate text. {self._model.ability}")

    def _job(
        self,
        ask: JobSpec,
        filled: ExpandedPrompt,
        max_tokens: int,
        shared: _Shared,
        parser_config: ParserConfig,
    ) -> Job:
        prompt, least, constraint = filled.tokens, ask.min_tokens.value, None
        if ask.logprob_options and (ask.logprob_options.prompt_from or 0) > len(prompt):
            raise invalid("logprob_start_len", f"it is past the prompt's {len(prompt):,} tokens")
        if least > max_tokens:
            raise invalid(ask.min_tokens.field, f"it is above the {max_tokens:,} tokens allowed")
        if least and len(shared.settings["stop_ids"]) >= self._model.sampled_ids:
            raise invalid(ask.min_tokens.field, "stop_token_ids leave no token to reach it with")
        if shared.constraint:  # Its mask alone decides, so that some token is always allowed.
            linger = max_tokens if ask.fields.ignore_eos else least
            least, constraint = 0, replace(shared.constraint, min_tokens=linger)
        seed = self._seeds.draw() if ask.seed is None else ask.seed % 2**64
        salt = ask.salt if any(ask.salt) else ()
        if embeddings := ask.embeddings[: 4 * self.hidden_size * len(prompt)]:
            salt = (*ask.salt, hashlib.sha256(embeddings).hexdigest())
        request = Request(
            0,
            prompt,
            Sampling(max_tokens, least, seed=seed, **shared.settings),
            ask.fields.n,
            ask.logprob_options,
            Identity(salt=salt, adapter=ask.model.adapter),
            ask.priority,
            constraint=constraint,
            embeddings=embeddings,
            hidden_from={"all": 0, "last": len(prompt) - 1}.get(ask.hidden),
            returns_routed_experts=ask.returns_routed_experts,
            media=filled.media,
            mrope_deltas=filled.mrope_deltas,
        )
        is_parsed = parser_config.is_needed and (ask.parser_config or ask.may_reason)
        has_default_length = ask.max_tokens.value is None
        return Job(
            request,
            shared.text,
            ask.model.name,
            has_default_length,
            shared.grammar,
            parser_config if is_parsed else None,
            ask.turn,
            ask.hidden,
            self.hidden_size,
            self._experts_per_token,
        )

    def _raw_reading(self, ask: JobSpec, prompt: list[int]) -> ParserConfig:
        """A raw prompt is taken to have a thought to come only if it, or its request, says so."""
        may_reason = ask.may_reason or ask.fields.budget is not None
        if not (may_reason or ask.fields.constraints):
            return ParserConfig()
        reason = "require_reasoning" if ask.may_reason else "thinking_budget"
        constraints = ask.fields.constraints
        formats = self.prompter(constraints[0].field if constraints else reason).formats
        is_inside = (
            ask.may_reason and formats.reasoning_format and formats.reasoning_format.starts_inside
        )
        usual: ReasoningStart = "inside" if is_inside else "before" if may_reason else "after"
        return ParserConfig(formats.reasoning_format, formats.start_after(prompt) or usual)

    def _share(
        self,
        ask: JobSpec,
        parser_config: ParserConfig,
        patterns: dict[tuple[str, ...], StopPatterns],
    ) -> _Shared:
        fields, constraint = ask.fields, None
        settings = self._sampling(fields)
        if grammar := reply_grammar(fields.output_grammar(), parser_config, fields.budget):
            stop_ids = settings["stop_ids"] | self._model.end_ids
            settings["stop_ids"] = frozenset(i for i in stop_ids if i < self._model.sampled_ids)
            constraint = self._constraint(grammar, settings["stop_ids"])
        stops = sorted(filter(None, [*fields.stop, self._turn_end if ask.parser_config else ""]))
        if sources := tuple(filter(None, fields.stop_regex)):
            try:
                patterns[sources] = patterns.get(sources) or StopPatterns([*sources])
            except ValueError as error:
                raise invalid("stop_regex", str(error)[:200]) from None
        if stops or sources:
            self.encoder("stop")
        is_marked = grammar or (parser_config.is_needed and (ask.parser_config or ask.may_reason))
        text = TextOptions(
            tuple(stops),
            fields.no_stop_trim,
            fields.skip_special_tokens,
            ask.min_tokens.value,
            patterns.get(sources),
            self.prompter("messages").formats.marker_ids if is_marked else frozenset(),
        )
        return _Shared(settings, text, grammar, constraint)

    def _constraint(self, grammar: OutputGrammar, stop_ids: frozenset[int]) -> Constraint:
        tag, limit = (
            encode({"type": "structural_tag", "format": grammar.tag}),
            limits.MAX_GRAMMAR_BYTES,
        )
        if len(tag) > limit:
            raise invalid(
                grammar.field, f"its grammar has {len(tag):,} bytes; the limit is {limit:,}"
            )
        if not (end_ids := stop_ids & self.prompter(grammar.field).formats.textless_ids):
            raise invalid(grammar.field, "the model has no end token: name one in stop_token_ids")
        return Constraint(tag.decode(), end_ids)

    def _fit(
        self, ask: JobSpec, filled: ExpandedPrompt, max_length: int
    ) -> tuple[list[int], int, bool]:
        """The prompt, its `max_tokens`, and whether the prompt was cut."""
        prompt, wanted = filled.tokens, ask.max_tokens.value
        holds = f"the {'context' if max_length == self._model.context_length else 'KV pool'} holds"
        advice = "or start with --allow-auto-truncate"
        if not prompt:
            raise invalid(ask.prompt.field, "a prompt is empty")
        if ask.turn and filled.media:
            raise invalid("session_params", "a session keeps no media: send the whole conversation")
        if ask.turn and ask.turn.history:
            has_start = self._encoder is not None and prompt[0] == self._encoder.start_id
            prompt = ask.turn.history + prompt[has_start:]
        longest = max_length if wanted == 0 else max_length - 1
        is_long = len(prompt) > longest
        may_truncate = (
            self._config.auto_truncate and ask.may_truncate and longest and not filled.media
        )
        if is_long and not may_truncate:
            other_way = "" if self._config.auto_truncate else f", {advice}"
            if filled.media:
                other_way = ", or send less media"
            message = (
                f"{ask.prompt.field} has {len(prompt):,} tokens but {holds} {max_length:,}, "
                f"output included: shorten it{other_way}"
            )
            raise ApiError(400, message, ask.prompt.field, TOO_LONG)
        prompt = prompt[:longest]
        room = max_length - len(prompt)
        if wanted is None:
            wanted = room if ask.default_tokens is None else min(ask.default_tokens, room)
        if wanted > room and not self._config.auto_truncate:
            message = (
                f"{ask.max_tokens.field} is {wanted:,} and the prompt has {len(prompt):,} tokens, "
                f"but {holds} {max_length:,}: ask for {room:,} or fewer, {advice}"
            )
            raise ApiError(400, message, ask.max_tokens.field, TOO_LONG)
        return prompt, min(wanted, room), is_long

    def _sampling(self, fields: SamplingFields) -> dict[str, Any]:
        self.check_ids("logit_bias", list(fields.logit_bias))
        self.check_ids("stop_token_ids", fields.stop_token_ids)
        values = {
            name: getattr(fields if name in fields.model_fields_set else self._defaults, name)
            for name in SamplingDefaults.model_fields
        }
        temperature, top_k = values["temperature"], values["top_k"]
        stop_ids = () if fields.ignore_eos else (*self._model.end_ids, *fields.stop_token_ids)
        return values | {
            "temperature": 0.0 if temperature < _GREEDY_BELOW else min(temperature, _LARGEST),
            "top_k": top_k if 0 < top_k < self._model.sampled_ids else 0,
            "repetition_penalty": max(values["repetition_penalty"], 1 / _LARGEST),
            "logit_bias": {
                i: min(max(b, -_LARGEST), _LARGEST)
                for i, b in fields.logit_bias.items()
                if i < self._model.sampled_ids
            },
            "stop_ids": frozenset(stop_ids),
        }
