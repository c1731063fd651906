// The Overview's cards for an appliance with several models.
import { integer, percent, short } from "../format.js";
import { html } from "../preact.js";
import { Badge, Card } from "../ui/layout.js";
import { Table } from "../ui/table.js";

export function ModelLoads({ models }) {
  const name = (model) => html`
    <strong>${model.name}</strong><small class="bad">${model.error ?? model.weights_warning}</small>
  `;
  const ifCaching = (cell) => (model) =>
    model.status === "ready" && model.kind === "generation" ? cell(model) : "–";
  const pool = ({ kv_tokens_in_use: used, kv_tokens_total: total }) =>
    total ? `${percent(used / total)} of ${short(total)}` : "–";
  const columns = [
    ["Model", name, "text"],
    ["Status", (model) => html`<${Badge} of=${model.is_paused ? "paused" : model.status} />`],
    ["Weights", (model) => model.weight_version, "names"],
    ["Tokens/s", (model) => short(model.tokens_per_second), "number"],
    ["Running", (model) => integer(model.is_paused ? 0 : model.running_requests), "number"],
    ["Queued", (model) => integer(model.queued_requests), "number"],
    ["Cache hits", ifCaching((model) => percent(model.cache_hit_rate)), "number"],
    ["KV pool", ifCaching(pool), "number"],
  ];
  return html`
    <${Card} title="Load by model">
      <${Table} label="Load by model" rows=${models} columns=${columns} />
    <//>
  `;
}

export function Processes({ processes }) {
  const columns = [
    ["Process", (process) => process.name],
    ["Model", (process) => process.model ?? html`<span class="quiet">All</span>`, "text"],
    ["PID", (process) => process.pid, "number"],
    ["Restarts", (process) => integer(process.restarts), "number"],
  ];
  return html`
    <${Card} title="Processes">
      <${Table} label="Processes" rows=${processes} columns=${columns} />
    <//>
  `;
}
