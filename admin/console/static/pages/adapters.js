// The page of LoRA adapters and their versions.
import { call, path } from "../api.js";
import { useAction, usePages, useDebounced } from "../hooks.js";
import { html, useState } from "../preact.js";
import { Check, Confirm, Dialog, Search, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, Notice, When } from "../ui/layout.js";
import { PagedTable, Table, actions } from "../ui/table.js";
import { explain } from "../wording.js";
import { AdapterForm } from "./adapter-form.js";

function Versions({ of: adapter, serve, add, onClose }) {
  const columns = [
    ["Version", (one) => one.version],
    [
      "Source",
      (one) => html`${one.source}<small><code>${one.digest.slice(0, 12)}</code></small>`,
      "text",
    ],
    ["Rank", (one) => one.rank, "number"],
    ["Added", (one) => html`<${When} time=${one.created_at} />`],
    actions(({ version }) =>
      version === adapter.version
        ? html`<${Badge} of="active" />`
        : html`<button type="button"
          onClick=${serve(adapter, version)}>Serve version ${version}</button>`,
    ),
  ];
  return html`
    <${Dialog} title="Versions of “${adapter.name}”" onClose=${onClose}>
      <${Table} label="Versions" rows=${adapter.versions} columns=${columns} />
      <div><button type="button" onClick=${add(adapter)}>Add a version</button></div>
    <//>
  `;
}

function identity({ name, source, status, error }) {
  const lead = status === "ready" ? "Its last new version was refused. " : "";
  return html`
    <strong>${name}</strong><small>${source}</small>
    <small class="bad">${error && lead + explain(error, "source", "Source")}</small>
  `;
}

export function Adapters({ models }) {
  const [search, setSearch] = useState("");
  const searched = useDebounced(search);
  const pages = usePages("adapters", { search: searched }, 5);
  const [dialog, open] = useDialog({ models });
  const action = useAction();

  async function change(method, route, body, outcome) {
    await call(method, route, { body }).finally(pages.reload);
    showToast(outcome);
  }
  const add = (earlier) => open(AdapterForm, { of: earlier, onDone: pages.reload });
  const serve = ({ name }, version) =>
    open(Confirm, {
      title: `Serve version ${version} of “${name}”?`,
      text: "New requests get it at once. Those that run finish on the version that they have.",
      verb: "Serve it",
      onSubmit: () =>
        change(
          "POST",
          path`adapters/${name}/rollback`,
          { version },
          `“${name}” is at version ${version}.`,
        ),
    });
  const remove = ({ name }) =>
    open(Confirm, {
      title: `Delete the adapter “${name}”?`,
      text: "All its versions go, and new requests for it fail.",
      verb: "Delete",
      onSubmit: () => change("DELETE", path`adapters/${name}`, undefined, `“${name}” is deleted.`),
    });
  const pin =
    ({ name, pinned }) =>
    (event) => {
      event.preventDefault();
      const outcome = `“${name}” is ${pinned ? "no longer pinned" : "pinned to the device"}.`;
      action.run(() => change("PUT", path`adapters/${name}`, { pinned: !pinned }, outcome));
    };

  const columns = [
    ["Name", identity, "text"],
    models.areSeveral && ["Base model", (adapter) => adapter.model, "text"],
    ["Status", (adapter) => html`<${Badge} of=${adapter.status} />`],
    ["Resident on", ({ residency }) => residency && html`<${Badge} of=${residency} />`],
    ["Version", (adapter) => adapter.version, "number"],
    ["Rank", (adapter) => adapter.rank, "number"],
    [
      "Pinned",
      (a) => html`<${Check} aria-label="Pin ${a.name}" checked=${a.pinned} onClick=${pin(a)} />`,
    ],
    ["Added", (adapter) => html`<${When} time=${adapter.created_at} />`],
    actions(
      (a) => html`
        <button aria-label="Versions of ${a.name}"
          onClick=${open(Versions, { of: a, serve, add })}>Versions</button>
        <button class="danger" aria-label="Delete ${a.name}" onClick=${remove(a)}>Delete</button>
      `,
    ),
  ];
  const empty = searched
    ? "No adapter matches."
    : "No adapters yet. Add one from files, or from the Hub.";
  return html`
    <${Heading} title="Adapters" about="LoRA adapters, which requests choose by name.">
      <${Search} label="Search adapters" onValue=${setSearch} />
      <button class="primary" onClick=${add()}>Add an adapter</button>
    <//>
    <${Notice}>${action.error?.message}<//>
    <${Card}><${PagedTable} label="Adapters" pages=${pages} columns=${columns} empty=${empty} /><//>
    ${dialog}
  `;
}
