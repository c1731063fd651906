"""A span for each SQL statement of a traced call. Values are bound, so they stay out of it."""

from typing import Any

import sqlalchemy as sa
from opentelemetry import trace


def trace_statements(engine: sa.Engine, tracer: trace.Tracer) -> None:
    """Hooks into the engine, so that a statement within a recorded span gets its own."""

    @sa.event.listens_for(engine, "before_cursor_execute", named=True)
    def begin(conn: sa.Connection, statement: str, **_: Any) -> None:
        if trace.get_current_span().is_recording():
            attributes = {"db.system.name": engine.dialect.name, "db.query.text": statement[:2000]}
            name = statement.split(maxsplit=1)[0]
            conn.info["span"] = tracer.start_span(
                name, kind=trace.SpanKind.CLIENT, attributes=attributes
            )

    @sa.event.listens_for(engine, "after_cursor_execute", named=True)
    def end(conn: sa.Connection, **_: Any) -> None:
        if span := conn.info.pop("span", None):
            span.end()

    @sa.event.listens_for(engine, "handle_error")
    def fail(context: sa.engine.ExceptionContext) -> None:
        connection = context.connection
        if connection is None or connection.invalidated:
            return
        if span := connection.info.pop("span", None):
            span.set_status(trace.StatusCode.ERROR)
            span.end()
