// The page of usage and its cost over time.
import { download, withQuery } from "../api.js";
import { integer, words, zone } from "../format.js";
import { useAction, useQuery, usePages } from "../hooks.js";
import { html, useState } from "../preact.js";
import { Chart } from "../ui/charts.js";
import { Field, Form, invalid } from "../ui/forms.js";
import { Card, Heading, Loaded, Notice } from "../ui/layout.js";
import { PagedTable } from "../ui/table.js";
import { Totals, figureColumns, keyCell } from "../ui/usage-figures.js";
import {
  DAY,
  MAX_POINTS,
  MEASURES,
  between,
  iso,
  latest,
  readSeries,
  sum,
} from "./usage-series.js";

const daysAgo = (count) => iso(Date.now() / 1000 - count * DAY).slice(0, 10);
const RANGES = {
  hour: ["Last hour", () => latest(60, "minute")],
  today: ["Today", () => between(daysAgo(0), daysAgo(0))],
  day: ["Last 24 hours", () => latest(24, "hour")],
  week: ["Last 7 days", () => latest(168, "hour")],
  month: ["Last 30 days", () => latest(30, "day")],
  year: ["Last year", () => latest(365, "day")],
  dates: ["Between two days", ({ since, until }) => between(since, until)],
};
const GROUPS = { tenant: "Tenant", key_id: "Key", model: "Model", user: "User" };
const labels = (names, label) => new Map(names.map((name) => [name, label(name)]));

/** What is wrong with two days, to show beside the one that was `edited`. */
function rangeError(days, edited) {
  const isDay = (day) => /^(19[7-9]|2\d\d)\d-/.test(day);
  const missing = [edited, "since", "until"].find((name) => !isDay(days[name]));
  if (missing) return invalid(missing, "Choose a day from 1970 to 2999.");
  const count = (Date.parse(days.until) - Date.parse(days.since)) / 1000 / DAY + 1;
  if (count < 1) return invalid(edited, "The first day is after the last.");
  if (count > MAX_POINTS) return invalid(edited, `Choose at most ${integer(MAX_POINTS)} days.`);
}

function Report({ span, group, measure, currency, may }) {
  const query = { ...span.query, group_by: group, order: measure };
  const read = (signal) => readSeries({ span, group, measure, may }, signal);
  const chart = useQuery(`${withQuery("usage", query)} by ${span.period}`, { read, every: 30 });
  const total = useQuery(withQuery("usage", { ...span.query, group_by: "none" }), { every: 30 });
  const pages = usePages("usage", query, 30);

  const name = (row) => (row.key_id ? keyCell(row) : (row.tenant_name ?? row.model ?? row.user));
  const columns = [[GROUPS[group], name, "text"], ...figureColumns(currency)];
  const shown = chart.data ?? { span, measure };
  const title = `${words(shown.measure)} by ${shown.span.period}`;
  const unit = shown.measure === "cost" ? `In ${currency}. ` : "";
  const note = html`<small>${unit}Times in ${shown.span.timeZone ?? zone()}</small>`;
  const nothing = group === "user" ? "No request named a user" : "Nothing was used";
  const drawn = ({ span: { times, barSeconds, timeZone }, measure, series }) =>
    series.length
      ? html`<${Chart} label=${title} height=${240} format=${MEASURES[measure].format}
          summary=${sum} ...${{ times, barSeconds, timeZone, series }} />`
      : html`<p class="empty">${nothing} in this time.</p>`;
  return html`
    <${Totals} of=${total.data?.data[0]} currency=${currency} />
    <${Card} title=${title} actions=${note}><${Loaded} answer=${chart}>${drawn}<//><//>
    ${
      pages.data?.data.length !== 0 &&
      html`<${Card}>
        <${PagedTable} label="Usage" pages=${pages} columns=${columns} />
        ${group === "user" && html`<small>Only requests that name a <code>user</code> are listed.</small>`}
      <//>`
    }
  `;
}

export function Usage({ me, may }) {
  const groups = Object.keys(GROUPS).filter((name) => name !== "tenant" || may("metrics"));
  const [range, setRange] = useState("day");
  const [group, setGroup] = useState(groups[0]);
  const [measure, setMeasure] = useState("tokens");
  const [days, setDays] = useState({ since: daysAgo(7), until: daysAgo(0) });
  const error = range === "dates" ? days.error : undefined;
  const span = !error && RANGES[range][1](days);
  const action = useAction();

  function downloadCsv() {
    const group_by = `${span.period},tenant,key_id,model${group === "user" ? ",user" : ""}`;
    return download(withQuery("usage", { ...span.query, group_by, format: "csv" }), "usage.csv");
  }
  function setDay(name, value) {
    const next = { ...days, [name]: value };
    setDays({ ...next, error: rangeError(next, name) });
  }
  const day = (label, name) => html`
    <${Field} label=${label} name=${name} type="date" min="1970-01-01" max="2999-12-31"
      value=${days[name]} onValue=${(value) => setDay(name, value)} />
  `;
  const about = may("metrics") ? "each tenant, key and model" : `“${me.tenant}”`;
  return html`
    <${Heading} title="Usage" about="What ${about} has used.">
      <button disabled=${!span} onClick=${() => action.run(downloadCsv)}>Download CSV</button>
    <//>
    <${Notice}>${action.error?.message}<//>
    <${Form} class="row fields top" error=${error} onSubmit=${() => {}}>
      <${Field} label="Time" options=${labels(Object.keys(RANGES), (name) => RANGES[name][0])}
        value=${range} onValue=${setRange} />
      ${range === "dates" && [day("From (UTC)", "since"), day("To (UTC)", "until")]}
      <${Field} label="By" options=${labels(groups, (name) => GROUPS[name])} value=${group}
        onValue=${setGroup} />
      <${Field} label="Chart" options=${labels(Object.keys(MEASURES), words)} value=${measure}
        onValue=${setMeasure} />
    <//>
    ${span && html`<${Report} currency=${me.currency} ...${{ span, group, measure, may }} />`}
  `;
}
