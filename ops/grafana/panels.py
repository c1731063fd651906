"""Builders of PromQL queries, panels and dashboards, on top of Grafana's SDK."""

import json
import re
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models.common import (
    BigValueGraphMode,
    DataSourceRef,
    GraphThresholdsStyleMode,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    Threshold,
    ThresholdsMode,
    VariableRefresh,
)

PROMETHEUS = DataSourceRef(type_val="prometheus", uid="prometheus")
Panel = stat.Panel | timeseries.Panel
# The metrics of the appliance as a whole. All others have the label `model_name`.
_OF_NO_MODEL = re.compile(
    r"sglang:http_.*|appliance_(admin|tenant|gpu|flashinfer)_.*|appliance_(restarts_total|adapters"
    r"|adapters_on_host|startup_phase_seconds|database_up|journal_lag_seconds)"
)


def series(name: str, *matchers: str) -> str:
    """A metric's selector, limited to the instances and models that the dashboard has chosen."""
    model = [] if _OF_NO_MODEL.fullmatch(name) else ['model_name=~"$model"']
    return name + "{" + ", ".join(['instance=~"$instance"', *model, *matchers]) + "}"


def aggregated(aggregate: str, name: str, by: str, query: str) -> str:
    """Aggregates a query of the metric `name` over the instances, and keeps its models apart."""
    labels = filter(None, ["" if _OF_NO_MODEL.fullmatch(name) else "model_name", by])
    return f"{aggregate} by ({', '.join(labels)}) ({query})"


def gauge(name: str, by: str = "", aggregate: str = "sum") -> str:
    """A gauge's current value across the instances."""
    return aggregated(aggregate, name, by, series(name))


def rate(name: str, *matchers: str, by: str = "") -> str:
    return aggregated("sum", name, by, f"rate({series(name, *matchers)}[$__rate_interval])")


def increase(name: str, *matchers: str, by: str = "", over: str = "$__rate_interval") -> str:
    return aggregated("sum", name, by, f"increase({series(name, *matchers)}[{over}])")


def total(name: str, *matchers: str) -> str:
    """A counter's increase over the dashboard's time range, for the chosen models together."""
    return f"round(sum(increase({series(name, *matchers)}[$__range])))"


def mean(histogram: str, by: str = "") -> str:
    return f"{rate(f'{histogram}_sum', by=by)} / {rate(f'{histogram}_count', by=by)}"


def quantile(share: float, histogram: str, by: str = "le") -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_bucket', by=by)})"


def quantiles(histogram: str) -> dict[str, str]:
    return {f"p{percent}": quantile(percent / 100, histogram) for percent in (50, 95, 99)}


def _thresholds(below: str, limit: float | None, above: str) -> dashboard.ThresholdsConfig:
    steps = [Threshold(None, below)]
    if limit is not None:
        steps.append(Threshold(limit, above))
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)


def stat_panel(
    title: str,
    query: str,
    unit: str,
    *,
    red_from: float | None = None,
    red_below: float | None = None,
) -> stat.Panel:
    """A panel with one figure. With a limit, it is green within that and red outside it."""
    if red_below is not None:
        thresholds = _thresholds("red", red_below, "green")
    else:
        thresholds = _thresholds("text" if red_from is None else "green", red_from, "red")
    return (
        stat.Panel()
        .title(title)
        .datasource(PROMETHEUS)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .unit(unit)
        .thresholds(thresholds)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(BigValueGraphMode.NONE)
        .no_value("-")
        .height(4)
    )


def graph(
    title: str,
    queries: Mapping[str, str],
    unit: str,
    description: str = "",
    limit: float | None = None,
) -> timeseries.Panel:
    """A time series of `queries`, by their legends. `limit` is drawn as a dashed line.

    A query that is by model has the model's name put before its legend.
    """
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(PROMETHEUS)
        .unit(unit)
        .min(0)
        .fill_opacity(10)
        .legend(common.VizLegendOptions().show_legend(show_legend=True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
        .height(8)
    )
    for letter, (legend, query) in zip("ABCDEFGH", queries.items(), strict=False):
        parts = ["{{model_name}}" if "by (model_name" in query else "", legend]
        name = ": ".join(filter(None, parts))
        panel.with_target(
            prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name).range()
        )
    if limit is not None:
        style = common.GraphThresholdsStyleConfig().mode(GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_thresholds("green", limit, "red")).thresholds_style(style)
    return panel


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    """For series that are parts of one whole."""
    return panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(50)


def latency(title: str, histogram: str, limit: float | None = None) -> timeseries.Panel:
    """A graph of a histogram's quantiles. A click on a point finds the traces at least as slow."""
    query = {"refId": "A", "queryType": "search", "service": "appliance", "minDuration": "VALUEs"}
    pane = {
        "datasource": "jaeger",
        "queries": [query | {"datasource": {"type": "jaeger", "uid": "jaeger"}}],
        "range": {"from": "FROM", "to": "TO"},
    }
    url = "/explore?schemaVersion=1&panes=" + quote(json.dumps({"traces": pane}))
    for word, variable in ("VALUE", "__value.raw"), ("FROM", "__from"), ("TO", "__to"):
        url = url.replace(word, "${" + variable + "}")
    link = dashboard.DashboardLink("Traces this slow").url(url).target_blank(target_blank=True)
    return graph(
        title, quantiles(histogram), "s", "Click a point for its traces.", limit
    ).data_links([link])


def _variable(name: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .datasource(PROMETHEUS)
        .query(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(multi=True)
        .include_all(include_all=True)
        .all_value(".*")
    )


def board(
    uid: str, title: str, rows: Sequence[Sequence[Panel]], events: Mapping[str, tuple[str, str]]
) -> dashboard.Dashboard:
    """A dashboard whose rows are divided evenly. `events` has each annotation's query and label."""
    instances = _variable("instance", "label_values(appliance_ready, instance)")
    models = _variable(
        "model", 'label_values(appliance_model_state{instance=~"$instance"}, model_name)'
    )
    others = dashboard.DashboardLink("Appliance").type(DashboardLinkType.DASHBOARDS)
    built = (
        dashboard.Dashboard(title)
        .uid(f"appliance-{uid}")
        .tags(["appliance"])
        .refresh("10s")
        .time("now-30m", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(instances)
        .with_variable(models)
        .link(others.tags(["appliance"]).keep_time(keep_time=True).include_vars(include_vars=True))
    )
    for (name, (query, label)), colour in zip(
        events.items(), ("red", "blue", "green", "purple"), strict=True
    ):
        note = dashboard.AnnotationQuery().name(name).datasource(PROMETHEUS).expr(query)
        built.annotation(
            note.title_format(label).step("10s").icon_color(colour).enable(enable=True)
        )
    # The first panels of a row share the columns that are left over.
    placed = [
        (panel, len(range(index, 24, len(row)))) for row in rows for index, panel in enumerate(row)
    ]
    for panel_id, (panel, width) in enumerate(placed, start=1):
        built.with_panel(panel.id(panel_id).span(width))
    return built
