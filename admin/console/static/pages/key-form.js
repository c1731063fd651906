// The fields of a key, to make one or to change it.
import { integer, words, zone } from "../format.js";
import { useQuery } from "../hooks.js";
import { html } from "../preact.js";
import { Check, Dialog, Field, Fieldset, invalid } from "../ui/forms.js";
import { AllowedModels, PERIODS, RATES, changedFields, limitTexts } from "../ui/limit-fields.js";

const SCOPES = ["inference", "adapters", "weights", "metrics", "tenant", "admin"];
const SHORTEST_FIRST = [...Object.keys(PERIODS).filter(Boolean), null];
const PARSERS = {
  scopes: (text) => (text ? text.split(",") : []),
  expires_at: (text) => (text ? new Date(text).toISOString() : null),
};

function localTime(time) {
  const moment = new Date(time);
  return new Date(moment - moment.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

/** A key's fields, as the text that the form shows. */
const texts = (key) => ({
  ...limitTexts({ weight: 1, ...key }),
  name: key.name ?? "",
  expires_at: key.expires_at ? localTime(key.expires_at) : "",
});

const adminTexts = (key) => ({
  tenant: key.tenant === key.id ? "" : key.tenant,
  scopes: SCOPES.filter((scope) => (key.scopes ?? ["inference"]).includes(scope)).join(),
});

/** Says what the API would refuse, and then audit as an attempt to pass the team's limits. */
function checkWithinTeam(key, changes, team) {
  const after = { ...key, ...changes };
  const rank = ({ budget_period }) => SHORTEST_FIRST.indexOf(budget_period ?? null);
  const changesBudget = "token_budget" in changes || "budget_period" in changes;
  const names = [...Object.keys(RATES), "weight"].filter((name) => name in changes);
  if (changesBudget && rank(after) <= rank(team)) names.push("token_budget");
  for (const name of names) {
    const most = team[name] ?? (name === "weight" ? 1 : Infinity);
    if (after[name] > most)
      throw invalid(name, `The team allows at most ${most.toLocaleString("en")}.`);
  }
  const other = team.models && changes.models?.find((name) => !team.models.includes(name));
  if (other) throw invalid("models", `“${other}” is not among the team's models.`);
}

/** `onSave` gets only what has changed. A lead or a member stays within their team's limits. */
export function KeyForm({ of: key = {}, may, models, onSave, ...dialog }) {
  const setsAccess = may("admin") && !key.owner; // A person's key keeps its tenant and its scope.
  const team = useQuery(!may("admin") && "me/limits").data?.tenant;
  const before = { ...texts(key), ...(setsAccess && adminTexts(key)) };
  const field = (name, label, more) =>
    html`<${Field} name=${name} label=${label} defaultValue=${before[name]} ...${more} />`;
  const limit = (name) => ({
    type: "number",
    min: 0,
    placeholder: team?.[name] == null ? "No limit" : `The team's ${integer(team[name])}`,
  });
  const rate = ([name, label]) => field(name, label, limit(name));
  const scope = (name) => html`
    <${Check} name="scopes" value=${name} label=${name === "tenant" ? "Team lead" : words(name)}
      defaultChecked=${before.scopes.includes(name)} />
  `;
  function onSubmit(form) {
    const changes = changedFields(form, before, PARSERS);
    if (team) checkWithinTeam(key, changes, team);
    return onSave(changes);
  }
  return html`
    <${Dialog} onSubmit=${onSubmit} ...${dialog}>
      <div class="pairs">
        ${field("name", "Name", { required: true })}
        ${setsAccess && field("tenant", "Tenant", { placeholder: "Its own" })}
      </div>
      ${setsAccess && html`<${Fieldset} label="Scopes" name="scopes">${SCOPES.map(scope)}<//>`}
      <div class="pairs">
        ${Object.entries(RATES).map(rate)}
        ${field("weight", "Share of the GPU", { type: "number", step: "any", required: true })}
        ${field("token_budget", "Token budget", limit("token_budget"))}
        ${field("budget_period", "The budget renews", { options: PERIODS })}
        ${field("expires_at", `Expires (${zone()})`, { type: "datetime-local" })}
      </div>
      <${AllowedModels} initial=${before.models} within=${team?.models} ...${{ may, models }} />
    <//>
  `;
}
