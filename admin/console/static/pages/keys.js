// The page of API keys.
import { call, path, session } from "../api.js";
import { short, integer } from "../format.js";
import { usePages, useDebounced } from "../hooks.js";
import { useModelNames } from "../models.js";
import { html, useState } from "../preact.js";
import { Bar } from "../ui/charts.js";
import { Confirm, Dialog, Field, Search, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, When } from "../ui/layout.js";
import { Secret, Snippets } from "../ui/snippets.js";
import { PagedTable, actions } from "../ui/table.js";
import { KeyForm } from "./key-form.js";

const GRACES = { 0: "At once", 3600: "In an hour", 86400: "In a day", 604800: "In a week" };

function Budget({ of: { budget_used: used, token_budget: budget, budget_period: period } }) {
  if (budget === null) return html`<span class="quiet">No budget</span>`;
  const colour = `var(--${used >= budget ? "bad" : used > 0.8 * budget ? "warn" : "accent"})`;
  const label = `${integer(used)} of ${integer(budget)} tokens`;
  return html`
    <${Bar} values=${[used]} total=${budget} label=${label} colours=${[colour]} />
    <small>${short(used)} of ${short(budget)}${period && (period === "day" ? " today" : ` this ${period}`)}</small>
  `;
}

function limits(key) {
  const given = [
    key.requests_per_minute && `${short(key.requests_per_minute)} requests/min`,
    key.tokens_per_minute && `${short(key.tokens_per_minute)} tokens/min`,
    key.max_concurrent && `${short(key.max_concurrent)} at once`,
  ].filter(Boolean);
  return (given.length ? given : ["None"]).map((text) => html`<small>${text}</small>`);
}

function lastUse({ last_used_at, expires_at }) {
  if (expires_at && new Date(expires_at) < Date.now()) return html`<${Badge} of="expired" />`;
  return html`
    <${When} time=${last_used_at} otherwise="Never" />
    ${expires_at && html`<small>Expires <${When} time=${expires_at} /></small>`}
  `;
}

function KeySnippets({ of: key, status, may, models }) {
  const model = key.models?.[0];
  const base = useModelNames(may, models, model).find(({ name }) => name === model)?.base;
  return html`<${Snippets} status=${status} secret=${key.secret} model=${model} base=${base} />`;
}

const Reveal = ({ of: key, status, may, models, ...dialog }) => html`
  <${Dialog} title="The key “${key.name}”" ...${dialog}>
    <p>Copy it now. Only its hash is stored, so it cannot be shown again.</p>
    <${Secret} secret=${key.secret} />
    ${
      status &&
      key.scopes.some((scope) => ["inference", "admin"].includes(scope)) &&
      html`<${KeySnippets} of=${key} ...${{ status, may, models }} />`
    }
  <//>
`;

const Rotate = ({ of: key, ...dialog }) => html`
  <${Dialog} title="Rotate the key “${key.name}”?" verb="Rotate" isDanger ...${dialog}>
    <p>It gets a new secret, and keeps its limits and its usage.</p>
    <${Field} label="The old secret stops working" name="grace" options=${GRACES}
      defaultValue="3600" />
  <//>
`;

export function Keys({ me, may, models, status }) {
  const [search, setSearch] = useState("");
  const pages = usePages("keys", { search: useDebounced(search) }, 10);
  const [dialog, open] = useDialog({ may, models });

  function reveal(key) {
    if (key.id === me.id) session.keep(key.secret);
    open(Reveal, { of: key, status: status.data })();
    pages.reload();
    return false;
  }
  async function change(method, key, body, outcome) {
    await call(method, path`keys/${key.id}`, { body });
    showToast(`The key “${key.name}” is ${outcome}.`);
    pages.reload();
  }
  const create = open(KeyForm, {
    title: "New key",
    verb: "Create key",
    onSave: async (body) => reveal(await call("POST", "keys", { body })),
  });
  const edit = (key) =>
    open(KeyForm, {
      of: key,
      title: `Edit the key “${key.name}”`,
      verb: "Save",
      onSave: (body) => change("PATCH", key, body, "saved"),
    });
  const rotate = (key) =>
    open(Rotate, {
      of: key,
      async onSubmit(form) {
        const body = { grace_seconds: Number(form.get("grace")) };
        return reveal(await call("POST", path`keys/${key.id}/rotate`, { body }));
      },
    });
  const revoke = (key) =>
    open(Confirm, {
      title: `Revoke the key “${key.name}”?`,
      text: `It stops working at once, and its running requests end.${
        key.id === me.id ? " You are signed in with it." : ""
      }`,
      verb: "Revoke",
      onSubmit: () => change("DELETE", key, undefined, "revoked"),
    });

  const columns = [
    [
      "Name",
      (k) =>
        html`<strong>${k.name}</strong><small><code>${k.prefix && `${k.prefix}…`}</code></small>`,
      "text",
    ],
    [
      "Tenant",
      (key) => (key.tenant === key.id ? html`<span class="quiet">Its own</span>` : key.tenant),
      "text",
    ],
    ["Scopes", (key) => key.scopes.join(", ")],
    ["Budget", (key) => html`<${Budget} of=${key} />`],
    ["Limits", limits],
    ["Last used", lastUse],
    actions(
      (key) => html`
        <button aria-label="Edit ${key.name}" onClick=${edit(key)}>Edit</button>
        <button aria-label="Rotate ${key.name}" onClick=${rotate(key)}>Rotate</button>
        <button class="danger" aria-label="Revoke ${key.name}"
          onClick=${revoke(key)}>Revoke</button>
      `,
    ),
  ];
  return html`
    <${Heading} title="Keys" about="Who may call, and how much.">
      <${Search} label="Search keys" onValue=${setSearch} />
      <button class="primary" onClick=${create}>New key</button>
    <//>
    <${Card}>
      <${PagedTable} label="Keys" pages=${pages} columns=${columns} empty="No key matches." />
    <//>
    ${dialog}
  `;
}
