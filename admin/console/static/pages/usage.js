// The page of token usage over time.
import { call, download, withQuery } from "../api.js";
import { percent, short, integer } from "../format.js";
import { useAction, useQuery, usePages } from "../hooks.js";
import { html, useState } from "../preact.js";
import { Chart } from "../ui/charts.js";
import { Field } from "../ui/forms.js";
import { Card, Heading, Loaded, Notice, Stat } from "../ui/layout.js";
import { PagedTable } from "../ui/table.js";

const SECONDS = { minute: 60, hour: 3600, day: 86400 };
const RANGES = {
  hour: ["Last hour", "minute", 60],
  day: ["Last 24 hours", "hour", 24],
  week: ["Last 7 days", "hour", 168],
  month: ["Last 30 days", "day", 30],
  year: ["Last year", "day", 365],
  dates: ["Between two days", "day"],
};
const GROUPS = { tenant: "Tenant", key_id: "Key", model: "Model" };
const MEASURES = { tokens: "Tokens", requests: "Requests" };
const CHARTED = 5;
const MAX_POINTS = 1000;

const amount = (row, measure) =>
  measure === "tokens" ? row.prompt_tokens + row.completion_tokens : row.requests;
const nameOf = (row, group) => row.key_name ?? row.tenant_name ?? row[group];
const iso = (seconds) => new Date(1000 * seconds).toISOString();
const sum = (values) => values.reduce((a, b) => a + b, 0);

/** The starts of the chart's periods, and the query for them. Days are UTC's. */
function span(range, days) {
  const [, period, count] = RANGES[range];
  const size = SECONDS[period];
  const [first, last] = days.map((day) => Date.parse(day) / 1000);
  const end = count || !last ? Math.floor(Date.now() / 1000 / size) * size : last;
  const length = count ?? Math.min(Math.max((end - (first || end)) / size + 1, 1), MAX_POINTS);
  const times = Array.from({ length }, (_, index) => end - size * (length - 1 - index));
  return { period, times, query: { since: iso(times[0]), until: iso(end + size) } };
}

/** The largest few each get a series, and one more holds the rest. */
async function readSeries({ period, times, query }, group, measure, signal) {
  const ask = async (more) =>
    (await call("GET", withQuery("usage", { ...query, ...more }), { signal })).data;
  async function overTime(filter) {
    const rows = await ask({ ...filter, group_by: period, limit: MAX_POINTS });
    const byTime = new Map(rows.map((row) => [Date.parse(row.time) / 1000, amount(row, measure)]));
    return times.map((time) => byTime.get(time) ?? 0);
  }
  const largest = await ask({ group_by: group, order: measure, limit: CHARTED + 1 });
  const charted = largest.slice(0, CHARTED);
  const each = await Promise.all(charted.map((row) => overTime({ [group]: row[group] })));
  const series = charted.map((row, index) => ({ label: nameOf(row, group), values: each[index] }));
  if (largest.length > CHARTED) {
    const rest = (total, at) => Math.max(total - sum(each.map((values) => values[at])), 0);
    series.push({ label: "All others", values: (await overTime({})).map(rest) });
  }
  return { times, series, title: `${MEASURES[measure]} by ${period}` };
}

const Totals = ({ of: total }) => html`
  <dl class="stats">
    <${Stat} label="Requests" value=${short(total?.requests)}
      note=${total && `${integer(total.aborted_requests)} aborted`} />
    <${Stat} label="Prompt tokens" value=${short(total?.prompt_tokens)}
      note=${total && `${percent(total.cached_tokens / (total.prompt_tokens || 1))} cached`} />
    <${Stat} label="Output tokens" value=${short(total?.completion_tokens)}
      note=${total && `${short(total.completion_tokens / (total.requests || 1))} a request`} />
  </dl>
`;

export function Usage() {
  const [range, setRange] = useState("day");
  const [group, setGroup] = useState("tenant");
  const [measure, setMeasure] = useState("tokens");
  const [days, setDays] = useState(
    [7, 0].map((n) => iso(Date.now() / 1000 - n * 86400).slice(0, 10)),
  );
  const chosen = span(range, days);
  const query = { ...chosen.query, group_by: group, order: measure };
  const read = (signal) => readSeries(chosen, group, measure, signal);
  const chart = useQuery(withQuery("usage", query), { read, every: 30 });
  const total = useQuery(withQuery("usage", { ...chosen.query, group_by: "none" }), { every: 30 });
  const pages = usePages("usage", query, 30);
  const action = useAction();

  const csv = { ...chosen.query, group_by: `${chosen.period},tenant,key_id,model`, format: "csv" };
  const day = (label, at) => html`
    <${Field} label=${label} type="date" min="1970-01-01" max="2999-12-31" value=${days[at]}
      onValue=${(value) => setDays(days.with(at, value))} />
  `;
  const count = (title, name) => [title, (row) => integer(row[name]), "number"];
  const columns = [
    [GROUPS[group], (row) => nameOf(row, group), "text"],
    count("Requests", "requests"),
    count("Prompt tokens", "prompt_tokens"),
    count("Of them cached", "cached_tokens"),
    count("Output tokens", "completion_tokens"),
  ];
  const title = chart.data?.title ?? "Over time";
  const drawn = ({ times, series }) =>
    series.length
      ? html`<${Chart} label=${title} isStacked height=${240} format=${short} summary=${sum}
          times=${times} series=${series} />`
      : html`<p class="empty">Nothing was used in this time.</p>`;
  const ranges = Object.fromEntries(Object.entries(RANGES).map(([name, [label]]) => [name, label]));
  return html`
    <${Heading} title="Usage" about="What each tenant, key and model has used.">
      <button onClick=${() => action.run(() => download(withQuery("usage", csv), "usage.csv"))}>
        Download CSV
      </button>
    <//>
    <${Notice}>${action.error?.message}<//>
    <div class="row fields">
      <${Field} label="Time" options=${ranges} value=${range} onValue=${setRange} />
      ${range === "dates" && [day("From (UTC)", 0), day("To (UTC)", 1)]}
      <${Field} label="By" options=${GROUPS} value=${group} onValue=${setGroup} />
      <${Field} label="Chart" options=${MEASURES} value=${measure} onValue=${setMeasure} />
    </div>
    <${Totals} of=${total.data?.data[0]} />
    <${Card} title=${title}><${Loaded} answer=${chart}>${drawn}<//><//>
    ${
      pages.data?.data.length !== 0 &&
      html`<${Card}><${PagedTable} label="Usage" pages=${pages} columns=${columns} /><//>`
    }
  `;
}
