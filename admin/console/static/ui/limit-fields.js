// The fields that the forms of keys and of teams share.
import { lines } from "../format.js";
import { useQuery } from "../hooks.js";
import { useModelNames } from "../models.js";
import { html, useState } from "../preact.js";
import { Check, Field } from "./forms.js";

export const RATES = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  max_concurrent: "Requests at once",
};
export const PERIODS = { "": "Never" };
for (const name of ["minute", "hour", "day", "week", "month"]) PERIODS[name] = `Each ${name}`;
const NUMBERS = [...Object.keys(RATES), "token_budget", "weight"];

/** The limits of a key or a team, as the text that a form shows. */
export const limitTexts = (account) => ({
  models: account.models?.join("\n") ?? "",
  budget_period: account.budget_period ?? "",
  ...Object.fromEntries(NUMBERS.map((name) => [name, String(account[name] ?? "")])),
});

function parseLimit(name, text) {
  if (!text) return null;
  if (name === "models") return lines(text);
  return NUMBERS.includes(name) ? Number(text) : text;
}

/**
 * The values of the fields whose text differs from `before`, so that another's edit of the rest
 * stays. `parsers` read the fields that are neither limits nor plain text.
 */
export function changedFields(form, before, parsers) {
  const after = Object.keys(before).map((name) => [name, form.getAll(name).join().trim()]);
  const changed = after.filter(([name, text]) => text !== before[name]);
  const parse = (name, text) => (parsers[name] ? parsers[name](text) : parseLimit(name, text));
  return Object.fromEntries(changed.map(([name, text]) => [name, parse(name, text)]));
}

/**
 * Offers the real names. Another must be confirmed, and is not refused, since a key may be made
 * before its adapter. With `within`, it offers those, and leaves any other to the form to refuse.
 */
export function AllowedModels({ initial, within, may, models }) {
  const [text, setText] = useState(initial);
  const listed = useModelNames(may, models);
  const usable = useQuery("me/limits").data?.models ?? [];
  const offered = within?.map((name) => ({ name })) ?? listed;
  const known = ["default", ...lines(initial), ...[...offered, ...usable].map(({ name }) => name)];
  const chosen = lines(text);
  const unknown = within ? [] : chosen.filter((name) => !known.includes(name));
  function choice({ name, about }) {
    const isChosen = chosen.includes(name);
    const next = isChosen ? chosen.filter((other) => other !== name) : [...chosen, name];
    return html`<button type="button" class="slim" title=${about} aria-pressed=${isChosen}
      onClick=${() => setText(next.join("\n"))}>${name}</button>`;
  }
  const names = unknown.map((name) => `“${name}”`).join(" or ");
  return html`
    <${Field} name="models" label="Models, one on a line" as="textarea" rows="2"
      placeholder=${within ? "All of the team's" : "All"} value=${text} onValue=${setText} />
    <div class="row choices" role="group" aria-label="Allow">${offered.map(choice)}</div>
    ${
      names &&
      html`<div class="notice warn">
        <p role="status">Nothing that is served here is named ${names}.</p>
        <${Check} key=${names} label="Allow it anyway: it will be added later" required />
      </div>`
    }
  `;
}
