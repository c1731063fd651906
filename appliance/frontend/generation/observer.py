"""The telemetry of each generation: its metrics, its spans, and its part of the log line."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import to_builtins
from opentelemetry import trace

from appliance.access.journal import Usage
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.generation.generation import Generation
from appliance.frontend.outputs.vocabulary import Vocabulary
from appliance.telemetry.metrics import RequestMetrics
from appliance.web.exchange import Exchange, tenant_labels

_MAX_LOGGED_TOKENS = 256  # Of a prompt or an output, below --log-requests-level 3.


@dataclass
class RequestLogging:
    """What a request's log line shows. It can change while the server runs."""

    is_on: bool
    level: int


class GenerationObserver:
    """Records the telemetry of generations, as the service and the tracker call its hooks."""

    def __init__(
        self,
        config: TelemetryConfig,
        vocabulary: Vocabulary | None,
        metrics: RequestMetrics,
        logging: RequestLogging,
    ) -> None:
        self._logging = logging
        self._config = config
        self._vocabulary = vocabulary
        self._metrics = metrics

    def on_token_gaps(self, previous_token_times: Iterable[float], now: float) -> None:
        """Records the inter-token latency of a report's tokens. Most share a previous time."""
        for previous, count in Counter(previous_token_times).items():
            self._metrics.inter_token_latency.observe_many(now - previous, count)

    def on_first_token(self, generation: Generation, now: float) -> None:
        if not generation.call.is_offline:
            seconds = now - generation.call.exchange.arrived_at
            self._metrics.time_to_first_token.observe_many(seconds, 1)

    def on_settled(self, generation: Generation, usage: Usage) -> None:
        """Counts a generation's tokens; and unless it was aborted, its lengths and latency."""
        metrics = self._metrics
        call = generation.call
        is_streamed = bool(call.stream_interval)
        metrics.requests[is_streamed].inc()
        metrics.prompt_tokens[is_streamed].inc(usage.prompt_tokens)
        metrics.generation_tokens[is_streamed].inc(usage.completion_tokens)
        metrics.cached_tokens.inc(usage.cached_tokens)
        if not generation.is_charged_by_decode_worker:
            tenant = tenant_labels(call.caller)
            metrics.tenants.requests.labels(*tenant).inc()
            metrics.tenants.tokens.labels(*tenant, "prompt").inc(usage.prompt_tokens)
            metrics.tenants.tokens.labels(*tenant, "cached").inc(usage.cached_tokens)
            metrics.tenants.tokens.labels(*tenant, "completion").inc(usage.completion_tokens)
            if usage.cost:
                metrics.tenants.cost.labels(*tenant).inc(float(usage.cost))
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
        queued_at, admitted_at = stages["prefill_waiting"]
        _, ended_at = stages["decode_loop"]
        metrics.queue_time.observe_many(admitted_at - queued_at, 1)
        metrics.e2e_latency.observe_many(ended_at - call.exchange.arrived_at, 1)

    def on_reply_end(self, generation: Generation) -> None:
        """Fills in the log line and the trace, when the reply has ended or its client has left."""
        exchange = generation.call.exchange
        counts = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "cached_tokens": generation.cached_tokens,
        }
        finish_reasons = sorted(
            {str(choice.finish_reason or "abort") for choice in generation.choices}
        )
        exchange.fields |= counts | generation.timings() | {"finish": finish_reasons}
        if generation.error:
            exchange.fields["error"] = generation.error.message
        if self._logging.is_on:
            exchange.fields |= self._details(generation, self._logging.level)
        if exchange.span.is_recording():
            stages = generation.stages()
            exchange.tracing.defer(lambda: self._trace(generation, stages, counts, finish_reasons))

    def _trace(
        self,
        generation: Generation,
        stages: dict[str, tuple[float, float]],
        counts: dict[str, int],
        finish_reasons: list[str],
    ) -> None:
        """Describes the request in its root span, and adds the spans of its stages."""
        call = generation.call
        exchange = call.exchange
        request = call.jobs[0].request
        sampling = request.sampling
        queued, admitted = stages["prefill_waiting"]
        _, ended_at = [*stages.values()][-1]
        root = exchange.span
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
                "gen_ai.response.finish_reasons": finish_reasons,
                "gen_ai.usage.input_tokens": counts["prompt_tokens"],
                "gen_ai.usage.output_tokens": counts["completion_tokens"],
                **{f"gen_ai.usage.{name}": count for name, count in counts.items()},
                "gen_ai.latency.time_in_queue": admitted - queued,
                "gen_ai.latency.e2e": ended_at - exchange.arrived_at,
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

        first_stage, *engine_stages = stages.items()
        _add_process_spans(exchange, "front", dict([first_stage]))
        _add_process_spans(exchange, "engine", dict(engine_stages))

    def _details(self, generation: Generation, level: int) -> dict[str, object]:
        """What --log-requests adds to the log line at that level."""
        jobs = generation.call.jobs
        limit = None if level >= 3 else _MAX_LOGGED_TOKENS
        details: dict[str, object] = {"rid": generation.call.name}
        if level >= 1:
            details["sampling"] = to_builtins(jobs[0].request.sampling)
        if level >= 2:
            details["prompts"] = [self._text(job.request.prompt[:limit]) for job in jobs]
            details["outputs"] = [
                self._text(choice.tokens[:limit]) for choice in generation.choices
            ]
        return details

    def _text(self, tokens: list[int]) -> str | list[int]:
        if self._vocabulary is None:
            return tokens
        return b"".join(map(self._vocabulary.bytes_of, tokens)).decode(errors="replace")


def _add_process_spans(
    exchange: Exchange, process: str, stages: dict[str, tuple[float, float]]
) -> None:
    """Adds a span for a process, with one inside it for each of its stages.

    The spans are made afterwards, from the times that the engine reported.
    """

    def add_span(name: str, parent: trace.Span, start: float, end: float) -> trace.Span:
        context = trace.set_span_in_context(parent)
        span = exchange.tracing.tracer.start_span(name, context, start_time=exchange.wall_ns(start))
        span.end(exchange.wall_ns(end))
        return span

    starts, ends = zip(*stages.values(), strict=True)
    process_span = add_span(process, exchange.span, starts[0], ends[-1])
    for stage, (start, end) in stages.items():
        add_span(stage, process_span, start, end)
