// The page of a month's bill, by tenant, key and model.
import { download, withQuery } from "../api.js";
import { useAction, usePages, useQuery } from "../hooks.js";
import { html, useState } from "../preact.js";
import { tenantFilter } from "../tenant-filter.js";
import { Field } from "../ui/forms.js";
import { Card, Heading, Loaded, Notice } from "../ui/layout.js";
import { PagedTable } from "../ui/table.js";
import { Totals, figureColumns, keyCell } from "../ui/usage-figures.js";

const MONTHS = 60;
const NOTHING = "Nothing was used in this month.";

/** The latest months by their YYYY-MM, newest first. They are UTC's. */
function recentMonths() {
  const now = new Date();
  const month = (_, ago) => {
    const start = new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - ago));
    const name = start.toLocaleString("en", { month: "long", year: "numeric", timeZone: "UTC" });
    return [start.toISOString().slice(0, 7), name];
  };
  return new Map(Array.from({ length: MONTHS }, month));
}

function ByTenant({ month, currency }) {
  const [since, until] = [new Date(month), new Date(month)];
  until.setUTCMonth(until.getUTCMonth() + 1);
  const range = { since: since.toISOString(), until: until.toISOString() };
  const pages = usePages("usage", { ...range, group_by: "tenant", order: "cost" }, 30);
  const link = ({ tenant, tenant_name }) =>
    html`<a href="#${withQuery("statement", { tenant })}">${tenant_name}</a>`;
  return html`
    <${Card} title="By tenant">
      <${PagedTable} label="Totals by tenant" pages=${pages} empty=${NOTHING}
        columns=${[["Tenant", link, "text"], ...figureColumns(currency)]} />
    <//>
  `;
}

function Month({ month, filter, isOfAll, currency }) {
  const pages = usePages(`statements/${month}`, filter, 30);
  const columns = [
    isOfAll && ["Tenant", (line) => line.tenant_name, "list"],
    ["Key", keyCell, "text"],
    ["Model", (line) => line.model, "list"],
    ...figureColumns(currency),
  ];
  const tenantName = !isOfAll && pages.data?.data[0]?.tenant_name;
  return html`
    <${Totals} of=${pages.data?.total} currency=${currency} />
    ${isOfAll && pages.data?.data.length !== 0 && html`<${ByTenant} ...${{ month, currency }} />`}
    <${Card} title=${tenantName ? `Lines of “${tenantName}”` : "Lines"}>
      <div class="stack dense">
        <${PagedTable} label="Lines" pages=${pages} columns=${columns} empty=${NOTHING} />
      </div>
    <//>
  `;
}

export function Statement({ me, may, tenant: named }) {
  const { currency } = me;
  const months = recentMonths();
  const [month, setMonth] = useState([...months.keys()][0]);
  const tenant = may("metrics") ? named : null; // A lead has only their own.
  const read = async (signal) => ({ tenant: await tenantFilter(tenant, may, signal) });
  const found = useQuery(tenant, { read });
  const filter = !tenant ? { data: {} } : found.isStale ? {} : found;
  const action = useAction();
  function downloadCsv() {
    const route = withQuery(`statements/${month}`, { ...filter.data, format: "csv" });
    return download(route, `statement-${month}.csv`);
  }
  const isOfAll = may("metrics") && !tenant;
  const shown = (filter) =>
    html`<${Month} key="${month} ${tenant}" ...${{ month, filter, isOfAll, currency }} />`;
  return html`
    <${Heading} title="Statement" about="A month's cost, at the prices that held when each request ran.">
      ${tenant && html`<a class="button" href="#statement">All tenants</a>`}
      <button disabled=${!filter.data} onClick=${() => action.run(downloadCsv)}>Download CSV</button>
    <//>
    <${Notice}>${action.error?.message}<//>
    <div class="row fields">
      <${Field} label="Month (UTC)" options=${months} value=${month} onValue=${setMonth} />
    </div>
    <${Loaded} answer=${filter}>${shown}<//>
  `;
}
