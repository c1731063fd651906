// The page of the audit log.
import { dateTime, integer } from "../format.js";
import { usePages, useDebounced } from "../hooks.js";
import { html, useState } from "../preact.js";
import { Field } from "../ui/forms.js";
import { Badge, Card, Heading } from "../ui/layout.js";
import { personName } from "../ui/person-name.js";
import { PagedTable } from "../ui/table.js";

const OUTCOMES = { "": "Any", success: "Success", refused: "Refused", failed: "Failed" };
const HOURS = {
  "": "Any time",
  1: "Last hour",
  24: "Last 24 hours",
  168: "Last 7 days",
  720: "Last 30 days",
};

/** Two things may have one name, so the id stands beside it. */
const target = ({ target: id, target_name: name, detail }) => html`
  ${name || id} ${name && name !== id && html`<code class="quiet">${id}</code>`}
  <small>${detail}</small>
`;

const COLUMNS = [
  ["Time", (row) => dateTime(row.time)],
  [
    "Actor",
    (row) =>
      html`<span title=${row.actor}>${personName(row.actor_name || row.actor)}</span><small>${row.port === "host" ? "On the host" : `On the ${row.port} port`}</small>`,
    "text",
  ],
  [
    "Action",
    (row) =>
      html`<code>${row.action}</code>${row.count > 1 && html`<small>${integer(row.count)} times</small>`}`,
  ],
  ["Target", target, "text"],
  ["Outcome", (row) => html`<${Badge} of=${row.outcome} />`],
];

export function Audit({ may }) {
  const [filters, setFilters] = useState({});
  const pages = usePages("audit", useDebounced(filters), 10);
  const set = (name) => (value) => setFilters({ ...filters, [name]: value.trim() });
  const setSince = (hours) =>
    set("since")(hours && new Date(Date.now() - hours * 3_600_000).toISOString());
  return html`
    <${Heading} title="Audit"
      about="Every change and every refusal${may("admin") ? "" : " in your team"}, through either port." />
    <div class="row fields">
      <${Field} label="Actor, action or target" type="search" maxlength="128"
        onValue=${set("search")} />
      <${Field} label="Outcome" options=${OUTCOMES} onValue=${set("outcome")} defaultValue="" />
      <${Field} label="Time" options=${HOURS} onValue=${setSince} defaultValue="" />
    </div>
    <${Card}><${PagedTable} label="Audit" pages=${pages} columns=${COLUMNS}
      empty="No record matches." /><//>
  `;
}
