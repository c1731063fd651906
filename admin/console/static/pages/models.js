// The page of models: their states, their memory and their aliases.
import { call, path } from "../api.js";
import { bytes, percent, words } from "../format.js";
import { isUnloaded } from "../models.js";
import { html, useState } from "../preact.js";
import { Check, Confirm, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, Loaded, Notice } from "../ui/layout.js";
import { Table, actions } from "../ui/table.js";
import { Aliases } from "./aliases.js";
import { DeviceMemory } from "./device-memory.js";
import { AddModel, EditModel } from "./model-form.js";
import { pricesColumn } from "./model-prices.js";

function identity({ name, source, revision, commit, error, status, is_default }) {
  const fault = error && (status === "failed" ? error : `The last change failed: ${error}`);
  return html`
    <strong>${name}</strong>${is_default && html` <span class="badge">Default</span>`}
    <small title=${commit}>${source !== name && source}${revision && ` @ ${revision}`}</small>
    <small class="bad">${fault}</small>
  `;
}

function state({ name, status, is_changing, progress, download_bytes, nodes }) {
  const size = status === "downloading" ? ` of ${bytes(download_bytes)}` : " downloaded";
  return html`
    <${Badge} of=${status} />${is_changing && html` <${Badge} of="changing" />`}
    ${
      progress !== null &&
      html`<progress aria-label="Download of ${name}" value=${progress} />
        <small>${percent(progress)}${size}</small>`
    }
    ${status === "elsewhere" && nodes.map((node) => html`<small>${node}</small>`)}
  `;
}

function memory(model) {
  const { memory_bytes, host_bytes } = model;
  const note = host_bytes ? `${bytes(host_bytes)} on the host` : isUnloaded(model) && "Unloaded";
  return html`${memory_bytes ? bytes(memory_bytes) : "–"}<small>${note}</small>`;
}

export function Models({ me, may, models, status }) {
  const [dialog, open] = useDialog({ currency: me.currency });
  const [busy, setBusy] = useState([]); // Names. A wake may take minutes, and holds up no other.
  const [error, setError] = useState();

  async function change(method, route, body, outcome) {
    await call(method, route, { body }).finally(models.reload);
    showToast(outcome);
  }
  async function act({ name }, method, route, body, outcome) {
    if (busy.includes(name)) return;
    setError(null);
    setBusy((names) => [...names, name]);
    await change(method, route, body, `“${name}” is ${outcome}.`).catch(setError);
    setBusy((names) => names.filter((other) => other !== name));
  }
  const pin = (model) => (event) => {
    event.preventDefault();
    const outcome = model.pinned ? "no longer pinned" : "pinned, and never sleeps";
    act(model, "PATCH", path`models/${model.name}`, { pinned: !model.pinned }, outcome);
  };
  const power = (model, verb, outcome) => () =>
    act(model, "POST", path`models/${model.name}/${verb}`, undefined, outcome);
  const add = (earlier) => open(AddModel, { of: earlier, onDone: models.reload });
  const edit = (model) => open(EditModel, { of: model, onDone: models.reload });
  const remove = ({ name }, outcome, question) =>
    open(Confirm, {
      ...question,
      onSubmit: () => change("DELETE", path`models/${name}`, undefined, `“${name}” ${outcome}.`),
    });

  function buttons(model) {
    const { name, status } = model;
    const isBusy = busy.includes(name);
    const button = (text, onClick, more) =>
      html`<button aria-label="${text} ${name}" onClick=${onClick} ...${more}>${text}</button>`;
    const danger = { class: "danger" };
    if (!model.is_stored && status === "failed") {
      const dismiss = () => act(model, "DELETE", path`models/${name}`, undefined, "dismissed");
      return [button("Retry", add(model)), button("Dismiss", dismiss)];
    }
    if (!model.is_stored) {
      const cancel = remove(model, "was not added", {
        title: `Stop adding “${name}”?`,
        text: "What has been downloaded for it is deleted.",
        verb: "Stop adding it",
        dismiss: "Go on adding it",
      });
      return button("Cancel", cancel, danger);
    }
    const [text, ...request] =
      {
        ready: model.pinned ? [] : ["Sleep", "sleep", "asleep"],
        asleep: ["Wake", "wake", "awake"],
        failed: ["Retry", "wake", "ready"],
      }[status] ?? [];
    const cancelChange = () =>
      act(model, "POST", path`models/${name}/cancel`, undefined, "unchanged");
    const deletion = remove(model, "is deleted", {
      title: `Delete the model “${name}”?`,
      text: "Its aliases, its weight versions and its download go with it. Running requests finish, and new ones fail.",
      verb: "Delete",
    });
    return [
      text &&
        html`<button aria-label="${text} ${name}" aria-disabled=${isBusy}
          onClick=${power(model, ...request)}>${isBusy ? "Working…" : text}</button>`,
      model.is_changing ? button("Cancel", cancelChange, danger) : button("Edit", edit(model)),
      !model.is_default && button("Delete", deletion, danger),
    ];
  }
  const pinned = (model) => html`
    <${Check} aria-label="Pin ${model.name}" checked=${model.pinned} onClick=${pin(model)}
      disabled=${!may("admin") || !model.is_stored || model.is_changing} />
  `;
  const columns = [
    ["Name", identity, "text"],
    ["Kind", ({ kind }) => (kind ? words(kind) : "–")],
    ["Status", state],
    [
      "Aliases",
      ({ aliases }) => (aliases.length ? aliases.map((one) => html`<p>${one}</p>`) : "–"),
      "names",
    ],
    ["Memory", memory, "number"],
    models.all.some(({ prices }) => prices) && pricesColumn(me.currency),
    ["Pinned", pinned],
    may("admin") && actions(buttons),
  ];
  return html`
    <${Heading} title="Models" about="What is served, behind one URL and one key.">
      ${may("admin") && html`<button class="primary" onClick=${add()}>Add a model</button>`}
    <//>
    <${Notice}>${error?.message}<//>
    <${Card}>
      <${Loaded} answer=${models}>
        ${() => html`<${Table} label="Models" rows=${models.all} columns=${columns} />`}
      <//>
    <//>
    <${DeviceMemory} models=${models} status=${status.data} />
    ${may("admin") && html`<${Aliases} may=${may} models=${models} />`}
    ${dialog}
  `;
}
