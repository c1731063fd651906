// The dialogs that add a model, once it is known to fit, and that change one.
import { call, path } from "../api.js";
import { bytes, counted, lines, words } from "../format.js";
import { html, useLayoutEffect, useRef, useState } from "../preact.js";
import { Check, Dialog, Field, showFailure, showToast } from "../ui/forms.js";
import { Facts } from "../ui/layout.js";
import { PriceFields, readPrices } from "./model-prices.js";
import { formatSettings, parseSettings } from "./model-settings.js";

/** A model's fields, as the text that the form shows. */
const texts = (model) => ({
  name: model.name ?? "",
  source: model.source ?? "",
  revision: model.revision ?? "",
  settings: formatSettings(model.settings ?? {}),
  aliases: model.aliases?.join("\n") ?? "",
});

const read = (form) => ({
  source: form.get("source")?.trim(),
  revision: form.get("revision")?.trim() || null,
  settings: parseSettings(form.get("settings") ?? ""),
  aliases: lines(form.get("aliases")),
  pinned: form.has("pinned"),
  prices: readPrices(form),
});

function Fields({ of: model, currency, onInput }) {
  const before = texts(model);
  const field = (name, label, more) =>
    html`<${Field} name=${name} label=${label} defaultValue=${before[name]} ...${more} />`;
  const area = { as: "textarea", rows: 2, spellcheck: false };
  const name = field("name", "Name", { required: true, hint: "Requests give it as their model." });
  const origin = html`
    <div class="pairs">
      ${field("source", "Source", {
        required: true,
        placeholder: "org/model",
        hint: "A Hub id, or a folder under an import root.",
      })}
      ${field("revision", "Revision", { placeholder: "main", hint: "A branch, tag or commit." })}
    </div>
  `;
  const settings = field("settings", "Settings, one on a line", {
    ...area,
    hint: html`Such as <code>context_length: 8192</code>`,
  });
  return html`
    <div class="stack" onInput=${onInput}>
      ${!model.is_stored && name}
      ${!model.is_default && origin}
      <div class="pairs">
        ${!model.is_default && settings}
        ${field("aliases", "Aliases, one on a line", area)}
      </div>
      <${PriceFields} of=${model.prices} currency=${currency} />
      <${Check} name="pinned" label="Pinned: it never sleeps" defaultChecked=${model.pinned} />
    </div>
  `;
}

function Fit({ of: { fit, kind, devices, download_bytes } }) {
  const element = useRef();
  useLayoutEffect(() => {
    const dialog = element.current.closest("dialog");
    dialog.scrollTo(0, dialog.scrollHeight);
  }, []);
  const isBeside = fit.needed <= fit.beside_others;
  const each = devices.length > 1 ? `, for each of ${counted(devices.length, "rank")}` : "";
  const facts = {
    Kind: kind && words(kind),
    Download: download_bytes ? bytes(download_bytes) : "None",
    Weights: `${bytes(fit.weights)}${each}`,
    "It needs": `${bytes(fit.needed)} of a device, with its smallest KV cache`,
    "It can have": `${bytes(fit.beside_others)} beside the models that are awake`,
    "At most": `${bytes(fit.available)}, with all asleep that are not pinned`,
  };
  return html`
    <div class="stack" role="status" ref=${element}>
      <p class="notice ${isBeside ? "good" : "warn"}">
        ${isBeside ? "It fits beside the others." : "It fits, but another model must sleep while it is awake."}
      </p>
      <${Facts} of=${facts} />
    </div>
  `;
}

/** `of` is an earlier try that failed, to begin from. */
export function AddModel({ of: earlier = {}, currency, onDone, onClose }) {
  const [checked, setChecked] = useState(); // The body that was checked, and the answer.
  async function onSubmit(form, signal) {
    const body = { name: form.get("name").trim(), ...read(form) };
    if (JSON.stringify(body) !== checked?.body) {
      const model = await call("POST", "models?dry_run=true", { body, signal });
      setChecked({ body: JSON.stringify(body), model });
      return false;
    }
    await call("POST", "models?wait=false", { body });
    // Only an accepted call is undone: after a refusal, the name may be another model's.
    if (signal.aborted) await undo(body.name);
    else showToast(`“${body.name}” is on its way.`);
    onDone();
  }
  const undo = (name) =>
    call("DELETE", path`models/${name}`).then(
      () => showToast(`“${name}” was not added.`),
      (error) => showFailure(`“${name}” could not be cancelled. ${error.message}`),
    );
  return html`
    <${Dialog} title="Add a model" verb=${checked ? "Add" : "Check the fit"} isCancellable
      onSubmit=${onSubmit} onClose=${onClose}>
      <${Fields} of=${earlier} currency=${currency} onInput=${() => setChecked(null)} />
      ${checked?.model.fit && html`<${Fit} of=${checked.model} />`}
    <//>
  `;
}

/** It sends only what has changed, since to name the source again is to fetch it again. */
export function EditModel({ of: model, currency, onDone, onClose }) {
  async function onSubmit(form) {
    const after = read(form);
    const isChanged = (name) =>
      JSON.stringify(after[name]) !== JSON.stringify(model[name]) ||
      (name === "revision" && isChanged("source")); // A new source would drop it.
    const names = model.is_default ? ["aliases", "pinned", "prices"] : Object.keys(after);
    const body = Object.fromEntries(names.filter(isChanged).map((name) => [name, after[name]]));
    try {
      const saved = await call("PATCH", path`models/${model.name}?wait=false`, { body });
      showToast(`“${model.name}” is ${saved.is_changing ? "changing" : "saved"}.`);
    } finally {
      onDone();
    }
  }
  const about = model.is_default
    ? "The default model's source and settings come from the server's flags."
    : "With a new source or new settings, it serves on as it is until those have started.";
  return html`
    <${Dialog} title="Edit the model “${model.name}”" verb="Save" onSubmit=${onSubmit}
      onClose=${onClose}>
      <p class="quiet">${about}</p>
      <${Fields} of=${model} currency=${currency} />
    <//>
  `;
}
