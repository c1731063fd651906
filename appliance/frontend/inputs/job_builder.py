"""From what a route asks for to validated jobs: nothing else reaches the engine."""

import hashlib
from typing import NamedTuple

from msgspec.json import encode
from msgspec.structs import replace

from appliance.config.frontend import FrontendConfig
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.constraints.reply import reply_grammar
from appliance.frontend.inputs.constraints.tags import OutputGrammar
from appliance.frontend.inputs.context_limit import ContextLimit
from appliance.frontend.inputs.fields import SamplingDefaults
from appliance.frontend.inputs.job import Job, JobSpec
from appliance.frontend.inputs.media.placeholders import ExpandedPrompt
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.frontend.inputs.sampling import resolve_sampling
from appliance.frontend.inputs.seeds import Seeds
from appliance.frontend.inputs.size_checks import check_sizes
from appliance.frontend.inputs.token_bans import with_bans
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.frontend.outputs.parsers.message import ParserConfig, ReasoningStart
from appliance.frontend.outputs.stop_patterns import StopPatterns
from appliance.protocol.request import Constraint, Identity, Request, Sampling
from appliance.web.errors import invalid


class _FittedPrompt(NamedTuple):
    """A prompt that fits the context, with the output that it leaves room for."""

    expanded: ExpandedPrompt
    max_tokens: int
    is_truncated: bool


class _SharedSettings(NamedTuple):
    """What the prompts of a batch often have in common, and is costly to make."""

    sampling: Sampling
    text_options: TextOptions
    grammar: OutputGrammar | None
    constraint: Constraint | None


class JobBuilder:
    """Validates the specs of a call that generates, and makes a job of each."""

    def __init__(self, config: FrontendConfig, prompts: PromptProcessor, seeds: Seeds) -> None:
        self._config = config.requests
        self._model = config.model
        self._prompts = prompts
        self._seeds = seeds
        self._defaults = SamplingDefaults(**config.model.sampling_defaults)
        self._turn_end = config.text.turn_end if config.text else ""
        moe = config.model.decoder.moe if config.model.decoder else None
        self._experts_per_token = config.model.spec.num_layers * moe.top_k if moe else 0

    def build(self, specs: list[JobSpec], max_length: int) -> list[Job]:
        """The jobs, none longer than `max_length` tokens. Raises 400 for any invalid value."""
        self._check_call(specs)
        limit_name = "context" if max_length == self._model.context_length else "KV pool"
        limit = ContextLimit(max_length, limit_name, self._config.auto_truncate)
        shared: dict[tuple[int, ReasoningStart], _SharedSettings] = {}
        stop_patterns: dict[tuple[str, ...], StopPatterns] = {}
        jobs = []
        for spec in specs:
            prompt = self._fit(spec, limit)
            tokens = prompt.expanded.tokens
            self._prompts.check_ids(spec.prompt.field, tokens)
            parser_config = spec.parser_config or self._raw_prompt_parser_config(spec, tokens)
            key = id(spec.sampling), parser_config.start
            if key not in shared:
                shared[key] = self._shared_settings(spec, parser_config, stop_patterns)
            jobs.append(self._job(spec, prompt, shared[key], parser_config))
        check_sizes(specs, jobs)
        return jobs

    def _check_call(self, specs: list[JobSpec]) -> None:
        num_sequences = sum(spec.sampling.n for spec in specs)
        if num_sequences > limits.MAX_SEQUENCES:
            message = f"{num_sequences:,} sequences, but the limit is {limits.MAX_SEQUENCES:,}"
            raise invalid("n", message)
        if num_sequences > 1 and specs[0].session_turn:
            raise invalid("session_params", "a session takes one prompt at a time, with n = 1")
        self._prompts.check_generates()
        wants_hidden_states = any(spec.hidden != "none" for spec in specs)
        if wants_hidden_states and not self._config.returns_hidden_states:
            raise invalid("return_hidden_states", "start with --enable-return-hidden-states")
        wants_routed_experts = any(spec.returns_routed_experts for spec in specs)
        if wants_routed_experts and not self._config.returns_routed_experts:
            raise invalid("return_routed_experts", "start with --enable-return-routed-experts")

    def _fit(self, spec: JobSpec, limit: ContextLimit) -> _FittedPrompt:
        """The prompt with its media and its session's history, within the limit."""
        expanded = self._prompts.expand_media(spec.prompt, spec.media)
        tokens = expanded.tokens
        if not tokens:
            raise invalid(spec.prompt.field, "a prompt is empty")
        if spec.session_turn and expanded.media:
            raise invalid("session_params", "a session keeps no media: send the whole conversation")
        if spec.session_turn and spec.session_turn.history:
            bos_id = self._prompts.bos_id
            has_bos = bos_id is not None and tokens[0] == bos_id
            tokens = spec.session_turn.history + (tokens[1:] if has_bos else tokens)
        kept = limit.fit_prompt(spec, tokens, has_media=bool(expanded.media))
        return _FittedPrompt(
            expanded=expanded._replace(tokens=kept),
            max_tokens=limit.fit_max_tokens(spec, len(kept)),
            is_truncated=len(kept) < len(tokens),
        )

    def _job(
        self,
        spec: JobSpec,
        prompt: _FittedPrompt,
        shared: _SharedSettings,
        parser_config: ParserConfig,
    ) -> Job:
        return Job(
            request=self._request(spec, prompt, shared),
            text_options=shared.text_options,
            model=spec.model.name,
            prices=spec.model.prices,
            has_default_length=spec.max_tokens.value is None,
            grammar=shared.grammar,
            parser_config=parser_config if _is_parsed(spec, parser_config) else None,
            session_turn=spec.session_turn,
            hidden=spec.hidden,
            hidden_size=self._prompts.hidden_size,
            experts_per_token=self._experts_per_token,
            is_truncated=prompt.is_truncated,
        )

    def _request(self, spec: JobSpec, prompt: _FittedPrompt, shared: _SharedSettings) -> Request:
        tokens = prompt.expanded.tokens
        max_tokens = prompt.max_tokens
        min_tokens = spec.min_tokens.value
        if spec.logprob_options and (spec.logprob_options.prompt_from or 0) > len(tokens):
            raise invalid("logprob_start_len", f"it is past the prompt's {len(tokens):,} tokens")
        if min_tokens > max_tokens:
            raise invalid(spec.min_tokens.field, f"it is above the {max_tokens:,} tokens allowed")
        if min_tokens and len(shared.sampling.stop_ids) >= self._model.sampled_ids:
            raise invalid(spec.min_tokens.field, "stop_token_ids leave no token to reach it with")
        allowed_ids = shared.sampling.allowed_ids
        if min_tokens and allowed_ids and shared.sampling.stop_ids.issuperset(allowed_ids):
            raise invalid(spec.min_tokens.field, "allowed_token_ids has only stop tokens")
        constraint = shared.constraint
        if constraint:  # Its mask alone decides, so that some token is always allowed.
            grammar_min_tokens = max_tokens if spec.sampling.ignore_eos else min_tokens
            constraint = replace(constraint, min_tokens=grammar_min_tokens)
            min_tokens = 0
        seed = self._seeds.draw() if spec.seed is None else spec.seed % 2**64
        sampling = replace(shared.sampling, max_tokens=max_tokens, min_tokens=min_tokens, seed=seed)
        salt = spec.salt if any(spec.salt) else ()
        embeddings = spec.embeddings[: 4 * self._prompts.hidden_size * len(tokens)]
        decoder = self._model.decoder
        if embeddings and decoder and decoder.ngram_layers:
            raise invalid("input_embeds", "this model looks up n-grams of tokens: send tokens")
        if embeddings and decoder and decoder.per_layer_embeddings:
            raise invalid("input_embeds", "each layer of this model embeds tokens: send tokens")
        if embeddings:  # The tokens are placeholders, so the cache must tell these apart.
            salt = (*spec.salt, hashlib.sha256(embeddings).hexdigest())
        return Request(
            id=0,
            prompt=tokens,
            sampling=sampling,
            n=spec.sampling.n,
            logprob_options=spec.logprob_options,
            identity=Identity(salt=salt, adapter=spec.model.adapter),
            priority=self._config.engine_priority(spec.priority),
            constraint=constraint,
            embeddings=embeddings,
            hidden_from={"all": 0, "last": len(tokens) - 1}.get(spec.hidden),
            returns_routed_experts=spec.returns_routed_experts,
            media=prompt.expanded.media,
            mrope_deltas=prompt.expanded.mrope_deltas,
        )

    def _raw_prompt_parser_config(self, spec: JobSpec, prompt: list[int]) -> ParserConfig:
        """How to parse a raw prompt's reply: it reasons only if the prompt or request says so."""
        may_reason = spec.may_reason or spec.sampling.reasoning_budget is not None
        constraints = spec.sampling.constraints
        if constraints:
            field = constraints[0].field
        elif may_reason:
            field = "require_reasoning" if spec.may_reason else "thinking_budget"
        else:
            return ParserConfig()
        formats = self._prompts.formats(field)
        default_start: ReasoningStart = "before" if may_reason else "after"
        if spec.may_reason and formats.starts_inside_reasoning:
            default_start = "inside"
        start = formats.start_after_prompt(prompt) or default_start
        return ParserConfig(reasoning_format=formats.reasoning_format, start=start)

    def _shared_settings(
        self,
        spec: JobSpec,
        parser_config: ParserConfig,
        stop_patterns: dict[tuple[str, ...], StopPatterns],
    ) -> _SharedSettings:
        fields = spec.sampling
        self._prompts.check_ids("logit_bias", list(fields.logit_bias))
        self._prompts.check_ids("stop_token_ids", fields.stop_token_ids)
        sampling = resolve_sampling(fields, self._defaults, self._model)
        sampling = with_bans(sampling, fields, self._prompts, self._model.sampled_ids)
        grammar = reply_grammar(fields.output_grammar(), parser_config, fields.reasoning_budget)
        if grammar and sampling.allowed_ids:
            raise invalid("allowed_token_ids", f"it cannot hold together with {grammar.field}")
        constraint = None
        if grammar:  # A grammar needs an end token, even under `ignore_eos`.
            all_stop_ids = sampling.stop_ids | self._model.end_ids
            stop_ids = frozenset(i for i in all_stop_ids if i < self._model.sampled_ids)
            sampling = replace(sampling, stop_ids=stop_ids)
            constraint = self._constraint(grammar, stop_ids)
        keeps_markers = grammar is not None or _is_parsed(spec, parser_config)
        text_options = self._text_options(spec, stop_patterns, keeps_markers)
        return _SharedSettings(sampling, text_options, grammar, constraint)

    def _text_options(
        self, spec: JobSpec, stop_patterns: dict[tuple[str, ...], StopPatterns], keeps_markers: bool
    ) -> TextOptions:
        """The detokenizer's options. Equal patterns share one entry of `stop_patterns`."""
        fields = spec.sampling
        turn_end = self._turn_end if spec.parser_config else ""
        stops = tuple(sorted(filter(None, [*fields.stop, turn_end])))
        regexes = tuple(filter(None, fields.stop_regex))
        if regexes and regexes not in stop_patterns:
            try:
                stop_patterns[regexes] = StopPatterns([*regexes])
            except ValueError as error:
                raise invalid("stop_regex", str(error)[:200]) from None
        if stops or regexes:
            self._prompts.encoder("stop")  # Raises if there is no tokenizer.
        marker_ids = self._prompts.formats("messages").marker_ids if keeps_markers else frozenset()
        return TextOptions(
            stops=stops,
            keep_stop=fields.no_stop_trim,
            skip_special=fields.skip_special_tokens,
            min_tokens=spec.min_tokens.value,
            patterns=stop_patterns.get(regexes),
            marker_ids=marker_ids,
        )

    def _constraint(self, grammar: OutputGrammar, stop_ids: frozenset[int]) -> Constraint:
        tag = encode({"type": "structural_tag", "format": grammar.tag})
        if len(tag) > limits.MAX_GRAMMAR_BYTES:
            message = (
                f"its grammar has {len(tag):,} bytes; the limit is {limits.MAX_GRAMMAR_BYTES:,}"
            )
            raise invalid(grammar.field, message)
        end_ids = stop_ids & self._prompts.formats(grammar.field).textless_ids
        if not end_ids:
            raise invalid(grammar.field, "the model has no end token: name one in stop_token_ids")
        return Constraint(tag.decode(), end_ids)


def _is_parsed(spec: JobSpec, parser_config: ParserConfig) -> bool:
    """Whether the reply is split into reasoning, text and calls."""
    return parser_config.is_needed and (spec.parser_config is not None or spec.may_reason)
