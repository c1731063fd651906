// The page of the appliance's state, load and memory.
import { bytes, duration, percent, short, integer, words, zone } from "../format.js";
import { useQuery, usePages } from "../hooks.js";
import { sumOf } from "../models.js";
import { html } from "../preact.js";
import { Bar, Chart, Legend } from "../ui/charts.js";
import { Badge, Card, Facts, Heading, Loaded, Notice, Stat, When } from "../ui/layout.js";
import { PagedTable } from "../ui/table.js";
import { DeviceMemory } from "./device-memory.js";
import { FirstRun } from "./first-run.js";
import { ModelLoads, Processes } from "./model-loads.js";

const PHASES = ["read_model", "load_weights", "capture_graphs", "warm_up"];

/** The figures that can be added up over models. */
function totals(models) {
  const unpaused = models.filter((model) => !model.is_paused);
  const running = sumOf(unpaused, "running_requests");
  return {
    tokens_per_second: sumOf(models, "tokens_per_second"),
    running_requests: running,
    paused_requests: sumOf(models, "running_requests") - running,
    queued_requests: sumOf(models, "queued_requests"),
  };
}

function StartUp({ phases }) {
  const seconds = Object.fromEntries(phases.map((phase) => [phase.name, phase.seconds]));
  const current = PHASES.find((name) => !(name in seconds));
  const note = (name) =>
    name in seconds
      ? duration(1000 * seconds[name])
      : name === current
        ? "In progress…"
        : "Waiting";
  return html`
    <${Card} title="Starting">
      <progress aria-label="Start-up" max=${PHASES.length + 1} value=${phases.length} />
      <${Facts} of=${Object.fromEntries(PHASES.map((name) => [words(name), note(name)]))} />
    <//>
  `;
}

function Figures({ status, isOfOneModel }) {
  const { first_token_ms: first, requests } = useQuery("latency", { every: 2 }).data ?? {};
  const paused = status.paused_requests ? `, ${integer(status.paused_requests)} paused` : "";
  const used = status.kv_tokens_in_use / (status.kv_tokens_total || 1);
  return html`
    <dl class="stats">
      <${Stat} label="Output" value=${short(status.tokens_per_second)} note="tokens a second" />
      <${Stat} label="First token" value=${duration(first?.p50)}
        note=${requests ? `median; p95 is ${duration(first?.p95)}` : "no request this minute"} />
      <${Stat} label=${status.state === "paused" ? "Paused" : "Running"}
        value=${integer(status.running_requests)}
        note="${integer(status.queued_requests)} queued${paused}" />
      ${
        isOfOneModel &&
        html`
        <${Stat} label="Cache hits" value=${percent(status.cache_hit_rate)} note="of prompt tokens" />
        <${Stat} label="KV pool" value=${percent(used)}
          note="of ${short(status.kv_tokens_total)} tokens" />
      `
      }
    </dl>
  `;
}

function History({ samples }) {
  const first = samples[0]?.time ?? Date.now() / 1000;
  const blanks = Array.from(
    { length: Math.max(20 - samples.length, 0) },
    (_, i) => first - 2 * (i + 1),
  );
  const all = [...blanks.reverse().map((time) => ({ time })), ...samples];
  const chart = (title, fields) => html`
    <${Card} title=${title} actions=${html`<small>Times in ${zone()}</small>`}>
      <${Chart} label="${title}, in the last minutes" times=${all.map((one) => one.time)}
        format=${short} summary=${(values) => values.at(-1)}
        series=${Object.entries(fields).map(([label, name]) => ({
          label,
          values: all.map((one) => one[name] ?? null),
        }))} />
    <//>
  `;
  return html`
    <div class="columns">
      ${chart("Throughput", { "Output tokens a second": "tokens_per_second" })}
      ${chart("Sequences", { Running: "running_requests", Queued: "queued_requests" })}
    </div>
  `;
}

function Memory({ memory }) {
  const uses = { Weights: memory.weights, "KV pool": memory.kv, Adapters: memory.adapters };
  if (memory.state) uses["Recurrent state"] = memory.state;
  if (memory.graphs) uses.Graphs = memory.graphs;
  const ours = Object.values(uses).reduce((a, b) => a + b);
  if (memory.gpu_used > ours) uses.Other = memory.gpu_used - ours;
  const parts = Object.entries(uses).map(([label, size]) => ({ label, text: bytes(size) }));
  const text = memory.gpu_total
    ? `${bytes(memory.gpu_used)} of ${bytes(memory.gpu_total)} in use`
    : `${bytes(ours)} set aside`;
  return html`
    <${Card} title=${memory.gpu_total ? "GPU memory" : "Memory"}>
      <p>${text}</p>
      <${Bar} isTall values=${Object.values(uses)} total=${memory.gpu_total ?? ours}
        label=${text} />
      <${Legend} parts=${parts} />
    <//>
  `;
}

function Nodes() {
  const applied = (isCurrent, error) =>
    html`<${Badge} of=${isCurrent ? "current" : "behind"} /><small>${error}</small>`;
  const columns = [
    ["Node", (node) => html`${node.id}<small>Version ${node.version}</small>`, "text"],
    ["State", (node) => html`<${Badge} of=${node.online ? node.state : "offline"} />`],
    ["Keys", (node) => applied(node.keys_current)],
    ["Adapters", (node) => applied(node.adapters_current, node.adapters_error), "text"],
    ["Weights", (n) => applied(n.weights_current, n.weights_error ?? n.weight_version), "text"],
    ["Started", (node) => html`<${When} time=${node.started_at} />`],
  ];
  return html`
    <${Card} title="Nodes">
      <${PagedTable} label="Nodes" pages=${usePages("nodes", {}, 5)} columns=${columns}
        empty="No node has reported yet." />
    <//>
  `;
}

function Serving({ status }) {
  const restarts = status.processes.reduce((sum, process) => sum + process.restarts, 0);
  const facts = {
    Model: status.model,
    Weights: status.weight_version,
    Device: status.device && `${status.device.toUpperCase()}, ${status.dtype}`,
    "Last start": duration(1000 * status.phases.reduce((sum, phase) => sum + phase.seconds, 0)),
    Restarts: integer(restarts),
  };
  return html`<${Card} title="Serving"><${Facts} of=${facts} /><//>`;
}

const OneModel = ({ status, history }) => html`
  <${Figures} status=${status} isOfOneModel />
  <${History} samples=${history} />
  <div class="columns">
    <${Serving} status=${status} />
    ${status.memory && html`<${Memory} memory=${status.memory} />`}
  </div>
`;

const SeveralModels = ({ status, models }) => html`
  <${Figures} status=${totals(models.here)} />
  <${History} samples=${models.history.map(({ time, data }) => ({ time, ...totals(data) }))} />
  <${ModelLoads} models=${models.here} />
  <${DeviceMemory} models=${models} status=${status} />
  <${Processes} processes=${status.processes} />
`;

export function Overview({ me, may, models, status: answer }) {
  const { model, state, grafana_url } = answer.data ?? {};
  const page = (status) => html`
    <${Notice} tone="warn">${status.weights_warning}<//>
    <${Notice}>
      ${status.database === "down" && "The database is down. Inference goes on, and usage will catch up."}
    <//>
    ${status.state === "starting" && html`<${StartUp} phases=${status.phases} />`}
    ${may("admin") && html`<${FirstRun} me=${me} status=${status} />`}
    <${models.areSeveral ? SeveralModels : OneModel} status=${status} models=${models}
      history=${answer.history} />
    <${Nodes} />
  `;
  return html`
    <${Heading} title="Overview" about=${models.areSeveral ? `${models.here.length} models` : model}>
      ${state && html`<${Badge} of=${state} />`}
      ${
        grafana_url &&
        html`<a class="button" href=${grafana_url} target="_blank"
        rel="noreferrer">Open Grafana</a>`
      }
    <//>
    <${Loaded} answer=${answer}>${page}<//>
  `;
}
