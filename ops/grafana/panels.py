"""Shorthands over Grafana's typed builder."""

import json
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models.common import (
    BigValueGraphMode,
    DataSourceRef,
    GraphThresholdsStyleMode,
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


def series(name: str, *matchers: str) -> str:
    return name + "{" + ", ".join(['instance=~"$instance"', *matchers]) + "}"


def rate(name: str, *matchers: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series(name, *matchers)}[$__rate_interval]))"


def total(name: str, *matchers: str, by: str = "") -> str:
    """Over the dashboard's range."""
    return f"round(sum by ({by}) (increase({series(name, *matchers)}[$__range])))"


def mean(histogram: str, by: str = "") -> str:
    return f"{rate(f'{histogram}_sum', by=by)} / {rate(f'{histogram}_count', by=by)}"


def quantile(share: float, histogram: str, by: str = "le") -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_bucket', by=by)})"


def quantiles(histogram: str) -> dict[str, str]:
    return {f"p{percent}": quantile(percent / 100, histogram) for percent in (50, 95, 99)}


def _thresholds(below: str, limit: float | None, above: str) -> dashboard.ThresholdsConfig:
    steps = [Threshold(None, below), *([] if limit is None else [Threshold(limit, above)])]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)


def number(
    title: str, query: str, unit: str, most: float | None = None, least: float | None = None
) -> stat.Panel:
    """Green within its limit, and red outside it."""
    colours = _thresholds("text" if most is None else "green", most, "red")
    return (
        stat.Panel()
        .title(title)
        .datasource(PROMETHEUS)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .unit(unit)
        .thresholds(colours if least is None else _thresholds("red", least, "green"))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(BigValueGraphMode.NONE)
        .no_value("-")
        .height(4)
    )


def graph(
    title: str, queries: Mapping[str, str], unit: str, about: str = "", limit: float | None = None
) -> timeseries.Panel:
    panel = (
        timeseries.Panel()
        .title(title)
        .description(about)
        .datasource(PROMETHEUS)
        .unit(unit)
        .min(0)
        .fill_opacity(10)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
        .height(8)
    )
    for letter, (legend, query) in zip("ABCDEFGH", queries.items(), strict=False):
        panel.with_target(
            prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend).range()
        )
    if limit is not None:
        style = common.GraphThresholdsStyleConfig().mode(GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_thresholds("green", limit, "red")).thresholds_style(style)
    return panel


def latency(title: str, histogram: str, limit: float | None = None) -> timeseries.Panel:
    """A click on it finds the traces that took at least as long as the point."""
    query = {"refId": "A", "queryType": "search", "service": "appliance", "minDuration": "VALUEs"}
    pane = {
        "datasource": "jaeger",
        "queries": [query | {"datasource": {"type": "jaeger", "uid": "jaeger"}}],
        "range": {"from": "FROM", "to": "TO"},
    }
    url = "/explore?schemaVersion=1&panes=" + quote(json.dumps({"traces": pane}))
    for word, variable in ("VALUE", "__value.raw"), ("FROM", "__from"), ("TO", "__to"):
        url = url.replace(word, "${" + variable + "}")
    link = dashboard.DashboardLink("Traces this slow").url(url).target_blank(True)
    return graph(
        title, quantiles(histogram), "s", "Click a point for its traces.", limit
    ).data_links([link])


def board(
    uid: str, title: str, rows: Sequence[Sequence[Panel]], events: Mapping[str, tuple[str, str]]
) -> dashboard.Dashboard:
    """The panels of a row share its width. `events` are annotations: (query, label) by name."""
    instances = (
        dashboard.QueryVariable("instance")
        .datasource(PROMETHEUS)
        .query("label_values(appliance_ready, instance)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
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
        .link(others.tags(["appliance"]).keep_time(True).include_vars(True))
    )
    for (name, (query, label)), colour in zip(
        events.items(), ("red", "blue", "green", "purple"), strict=True
    ):
        note = dashboard.AnnotationQuery().name(name).datasource(PROMETHEUS).expr(query)
        built.annotation(note.title_format(label).step("10s").icon_color(colour).enable(True))
    placed = [(panel, 24 // len(row)) for row in rows for panel in row]
    for panel_id, (panel, width) in enumerate(placed, start=1):
        built.with_panel(panel.id(panel_id).span(width))
    return built
