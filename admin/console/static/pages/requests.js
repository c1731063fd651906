// The page of live and slow requests.
import { call, path } from "../api.js";
import { counted, duration, integer } from "../format.js";
import { useQuery } from "../hooks.js";
import { html } from "../preact.js";
import { Bar, Legend } from "../ui/charts.js";
import { Confirm, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, Loaded, When } from "../ui/layout.js";
import { Table, actions } from "../ui/table.js";

const STAGES = {
  tokenize_ms: "Tokenize",
  queue_ms: "Queue",
  prefill_ms: "Prefill",
  decode_ms: "Decode",
};
const SHARED = [
  [
    "Key",
    (one) => html`${one.key_name}<small>${one.tenant}</small>`,
    "text",
  ],
  [
    "Model",
    (one) => html`${one.model}<small>${one.route}${one.offline && ", in a batch"}</small>`,
    "text",
  ],
  [
    "Prompt",
    (one) => html`${integer(one.prompt_tokens)}<small>${integer(one.cached_tokens)} cached</small>`,
    "number",
  ],
  ["Output", (one) => integer(one.completion_tokens), "number"],
  ["Time", (one) => duration(one.total_ms), "number"],
];

function Stages({ of: request, total }) {
  const values = Object.keys(STAGES).map((name) => request[name]);
  const texts = Object.values(STAGES).map((name, index) => `${name} ${duration(values[index])}`);
  const longest = values.indexOf(Math.max(...values));
  return html`<${Bar} values=${values} total=${total}
    label=${texts.join(", ")} /><small>${texts[longest]}</small>`;
}

export function Requests({ may }) {
  const live = useQuery("requests?limit=50", { every: 1 });
  const slowest = useQuery("requests?state=slowest&limit=15", { every: 5 });
  const [dialog, open] = useDialog();
  const abort = (request) =>
    open(Confirm, {
      title: `Abort this request of “${request.key_name}”?`,
      text: `Its caller gets what has been generated so far. Its x-request-id is ${request.request_id}.`,
      verb: "Abort",
      dismiss: "Let it run",
      async onSubmit() {
        await call("DELETE", path`requests/${request.id}`).finally(live.reload);
        showToast("The request is aborted.");
      },
    });
  const liveColumns = [
    ["State", (one) => html`<${Badge} of=${one.state} />`],
    ...SHARED,
    may("weights") &&
      actions((one) => html`<button class="danger" onClick=${abort(one)}>Abort</button>`),
  ];
  const slowColumns = (total) => [
    [
      "Arrived",
      (one) =>
        html`<${When}
          time=${one.arrived_at} /><small>${one.state === "aborted" && "Cut short"}</small>`,
    ],
    ...SHARED,
    ["Where it went", (one) => html`<${Stages} of=${one} total=${total} />`, "wide"],
  ];
  const { total, data: rows } = live.data ?? {};
  const count =
    total > 0 &&
    (total > rows.length
      ? `The oldest ${rows.length} of ${integer(total)}`
      : counted(total, "request"));
  const legend = html`<${Legend} parts=${Object.values(STAGES).map((label) => ({ label }))} />`;
  return html`
    <${Heading} title="Requests" about="On this appliance. Prompts and outputs are never shown." />
    <${Card} title="Running and queued" actions=${html`<span class="quiet">${count}</span>`}>
      <${Loaded} answer=${live}>
        ${({ data }) => html`<${Table} label="Live requests" rows=${data} columns=${liveColumns}
          empty="Nothing is running." />`}
      <//>
    <//>
    <${Card} title="The slowest of the last 15 minutes" actions=${legend}>
      <${Loaded} answer=${slowest}>
        ${({ data }) => html`<${Table} label="Slowest requests" rows=${data}
          columns=${slowColumns(data[0]?.total_ms)}
          empty="No request has ended in that time." />`}
      <//>
    <//>
    ${dialog}
  `;
}
