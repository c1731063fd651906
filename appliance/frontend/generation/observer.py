"""What a front tells of each generation: metrics, spans, and its part of the log line."""

from collections import Counter
from collections.abc import Iterable

from msgspec import to_builtins
from opentelemetry import trace

from appliance.access.journal import Usage
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.generation.generation import Generation
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.telemetry.metrics import RequestMetrics
from appliance.web.exchange import tenant_labels

_PARTIAL_TOKENS = 256


class GenerationObserver:
    def __init__(
        self, config: TelemetryConfig, vocabulary: Vocabulary | None, log_detail: bool, level: int
    ) -> None:
        self.log_requests = log_detail
        self.log_requests_level = level
        self._config = config
        self._vocabulary = vocabulary
        self._metrics = RequestMetrics(config.model_name)

    def on_token_gaps(self, earlier: Iterable[float], now: float) -> None:
        """For each token of a report, when its sequence got the one before. Most are the same."""
        for then, count in Counter(earlier).items():
            self._metrics.inter_token_latency.observe_many(now - then, count)

    def on_first_token(self, generation: Generation, now: float) -> None:
        if not generation.call.is_offline:
            self._metrics.time_to_first_token.observe_many(
                now - generation.call.exchange.arrived_at, 1
            )

    def on_settled(self, generation: Generation, usage: Usage) -> None:
        metrics, call = self._metrics, generation.call
        streamed, tenant = bool(call.stream_interval), tenant_labels(call.caller)
        metrics.requests[streamed].inc()
        metrics.prompt_tokens[streamed].inc(usage.prompt_tokens)
        metrics.generation_tokens[streamed].inc(usage.completion_tokens)
        metrics.cached_tokens.inc(usage.cached_tokens)
        if not generation.is_charged_by_decode_worker:
            metrics.tenant_requests.labels(*tenant).inc()
            for kind in ("prompt", "cached", "completion"):
                metrics.tenant_tokens.labels(*tenant, kind).inc(getattr(usage, f"{kind}_tokens"))
        if usage.aborted:
            metrics.aborted.inc()
            return
        metrics.prompt_length.observe_many(usage.prompt_tokens, 1)
        metrics.uncached_length.observe_many(usage.prompt_tokens - usage.cached_tokens, 1)
        metrics.output_length.observe_many(usage.completion_tokens, 1)
        if call.is_offline:  # Its waits are by design, and must raise no alert.
            return
        stages = generation.stages()
        for stage, (start, end) in stages.items():
            metrics.stages[stage].observe_many(end - start, 1)
        metrics.queue_time.observe_many(
            stages["prefill_waiting"][1] - stages["prefill_waiting"][0], 1
        )
        metrics.e2e_latency.observe_many(stages["decode_loop"][1] - call.exchange.arrived_at, 1)

    def on_reply_end(self, generation: Generation) -> None:
        """When the reply has ended, or its client has left."""
        exchange = generation.call.exchange
        counts = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "cached_tokens": generation.cached_tokens,
        }
        finishes = sorted({str(choice.finish_reason or "abort") for choice in generation.choices})
        exchange.fields |= counts | generation.timings() | {"finish": finishes}
        if generation.error:
            exchange.fields["error"] = generation.error.message
        if self.log_requests:
            exchange.fields |= self._details(generation, self.log_requests_level)
        if exchange.span.is_recording():
            stages = generation.stages()
            exchange.tracing.defer(lambda: self._trace(generation, stages, counts, finishes))

    def _trace(
        self,
        generation: Generation,
        stages: dict[str, tuple[float, float]],
        counts: dict[str, int],
        finishes: list[str],
    ) -> None:
        """Spans are made afterwards, from the times that the engine reported."""
        call, (queued, admitted) = generation.call, stages["prefill_waiting"]
        exchange, request = call.exchange, call.jobs[0].request
        root, sampling = exchange.span, request.sampling
        root.update_name(f"Req {exchange.id[:8]}")
        root.set_attributes(
            {
                "gen_ai.operation.name": "chat" if "chat" in exchange.path else "text_completion",
                "gen_ai.request.id": call.name or exchange.id,
                "gen_ai.request.model": call.jobs[0].model,
                "gen_ai.request.n": request.n,
                "gen_ai.request.max_tokens": sampling.max_tokens,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.top_k": sampling.top_k or -1,
                "gen_ai.request.top_p": sampling.top_p,
                "gen_ai.response.model": call.jobs[0].model,
                "gen_ai.response.finish_reasons": finishes,
                "gen_ai.usage.input_tokens": counts["prompt_tokens"],
                "gen_ai.usage.output_tokens": counts["completion_tokens"],
                **{f"gen_ai.usage.{name}": count for name, count in counts.items()},
                "gen_ai.latency.time_in_queue": admitted - queued,
                "gen_ai.latency.e2e": [*stages.values()][-1][1] - exchange.arrived_at,
                "appliance.tenant": call.caller.tenant,
            }
        )
        if generation.first_token_at:
            first_token = generation.first_token_at - exchange.arrived_at
            root.set_attribute("gen_ai.latency.time_to_first_token", first_token)
        if generation.error:
            root.set_status(trace.StatusCode.ERROR, generation.error.message)
        if self._config.trace_content:
            root.set_attribute("gen_ai.prompt", str(self._text(request.prompt)))
            root.set_attribute("gen_ai.completion", str(self._text(generation.choices[0].tokens)))

        def span(name: str, parent: trace.Span, start: float, end: float) -> trace.Span:
            context = trace.set_span_in_context(parent)
            made = exchange.tracing.tracer.start_span(
                name, context, start_time=exchange.wall_ns(start)
            )
            made.end(exchange.wall_ns(end))
            return made

        first, *later = stages.items()
        for process, own in ("front", [first]), ("engine", later):
            parent = span(process, root, own[0][1][0], own[-1][1][1])
            for stage, (start, end) in own:
                span(stage, parent, start, end)

    def _details(self, generation: Generation, level: int) -> dict[str, object]:
        jobs, cut = generation.call.jobs, None if level >= 3 else _PARTIAL_TOKENS
        details: dict[str, object] = {"rid": generation.call.name}
        if level >= 1:
            details["sampling"] = to_builtins(jobs[0].request.sampling)
        if level >= 2:
            details["prompts"] = [self._text(job.request.prompt[:cut]) for job in jobs]
            details["outputs"] = [self._text(choice.tokens[:cut]) for choice in generation.choices]
        return details

    def _text(self, tokens: list[int]) -> str | list[int]:
        if self._vocabulary is None:
            return tokens
        return b"".join(map(self._vocabulary.bytes_of, tokens)).decode(errors="replace")
