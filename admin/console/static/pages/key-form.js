// The fields of a key, to make one or to change it.
import { lines, words } from "../format.js";
import { useModelNames } from "../models.js";
import { html, useState } from "../preact.js";
import { Check, Dialog, Field } from "../ui/forms.js";

const SCOPES = ["inference", "adapters", "weights", "metrics", "admin"];
const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  max_concurrent: "Requests at once",
  token_budget: "Token budget",
};
const PERIODS = { "": "Never" };
for (const name of ["minute", "hour", "day", "week", "month"]) PERIODS[name] = `Each ${name}`;

function localTime(time) {
  const moment = new Date(time);
  return new Date(moment - moment.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

/** A key's fields, as the text that the form shows. */
const texts = (key) => ({
  name: key.name ?? "",
  tenant: key.tenant === key.id ? "" : key.tenant,
  scopes: SCOPES.filter((scope) => (key.scopes ?? ["inference"]).includes(scope)).join(),
  models: key.models?.join("\n") ?? "",
  expires_at: key.expires_at ? localTime(key.expires_at) : "",
  budget_period: key.budget_period ?? "",
  weight: String(key.weight ?? 1),
  ...Object.fromEntries(Object.keys(LIMITS).map((name) => [name, String(key[name] ?? "")])),
});

function parse(name, text) {
  if (name === "scopes") return text ? text.split(",") : [];
  if (!text) return null;
  if (name === "models") return lines(text);
  if (name === "expires_at") return new Date(text).toISOString();
  return name === "weight" || name in LIMITS ? Number(text) : text;
}

/** Any name may be typed, since a key may be made before its model. */
function AllowedModels({ initial, may, models }) {
  const [text, setText] = useState(initial);
  const chosen = lines(text);
  function choice({ name, about }) {
    const isChosen = chosen.includes(name);
    const next = isChosen ? chosen.filter((other) => other !== name) : [...chosen, name];
    return html`<button type="button" class="slim" title=${about} aria-pressed=${isChosen}
      onClick=${() => setText(next.join("\n"))}>${name}</button>`;
  }
  return html`
    <${Field} name="models" label="Models, one on a line" as="textarea" rows="2" placeholder="All"
      value=${text} onValue=${setText} />
    <div class="row choices" role="group" aria-label="Allow">
      ${useModelNames(may, models).map(choice)}
    </div>
  `;
}

/** `onSave` gets only what has changed, so that another's edit of the rest stays. */
export function KeyForm({ of: key = {}, may, models, onSave, ...dialog }) {
  const before = texts(key);
  function onSubmit(form) {
    const after = Object.keys(before).map((name) => [name, form.getAll(name).join().trim()]);
    const changed = after.filter(([name, text]) => text !== before[name]);
    return onSave(Object.fromEntries(changed.map(([name, text]) => [name, parse(name, text)])));
  }
  const field = (name, label, more) =>
    html`<${Field} name=${name} label=${label} defaultValue=${before[name]} ...${more} />`;
  const limit = ([name, label]) =>
    field(name, label, { type: "number", min: 0, placeholder: "No limit" });
  const scope = (name) => html`
    <${Check} name="scopes" value=${name} label=${words(name)}
      defaultChecked=${before.scopes.includes(name)} />
  `;
  return html`
    <${Dialog} onSubmit=${onSubmit} ...${dialog}>
      <div class="pairs">
        ${field("name", "Name", { required: true })}
        ${field("tenant", "Tenant", { placeholder: "Its own" })}
      </div>
      <fieldset><legend>Scopes</legend>${SCOPES.map(scope)}</fieldset>
      <div class="pairs">
        ${Object.entries(LIMITS).map(limit)}
        ${field("budget_period", "The budget renews", { options: PERIODS })}
        ${field("weight", "Share of the GPU", { type: "number", step: "any", required: true })}
        ${field("expires_at", "Expires", { type: "datetime-local" })}
        ${
          !models.areSeveral &&
          field("models", "Models, one on a line", { as: "textarea", rows: 1, placeholder: "All" })
        }
      </div>
      ${models.areSeveral && html`<${AllowedModels} initial=${before.models} ...${{ may, models }} />`}
    <//>
  `;
}
