// The fields of a team, to make one or to change it.
import { lines } from "../format.js";
import { html, useState } from "../preact.js";
import { toPercent } from "../ui/budget-alerts.js";
import { Dialog, Field, invalid } from "../ui/forms.js";
import { AllowedModels, PERIODS, RATES, changedFields, limitTexts } from "../ui/limit-fields.js";

function shares(text) {
  const percents = text.split(/[\s,%]+/).filter(Boolean);
  if (!percents.every((percent) => /^\d*\.?\d+$/.test(percent) && percent > 0 && percent <= 100))
    throw invalid("alert_at", "Give percentages above 0 and up to 100, such as 80, 100.");
  return percents.map((percent) => Number(`${percent}e-2`));
}

const PARSERS = { alert_at: shares, lead_groups: lines, member_groups: lines };

/** A team's fields, as the text that the form shows. */
const texts = (team) => ({
  ...limitTexts(team),
  ...(!team.id && { name: "" }),
  spend_limit: team.spend_limit ?? "",
  alert_at: (team.alert_at ?? [0.8, 1]).map(toPercent).join(", "),
  webhook_url: team.webhook_url ?? "",
  lead_groups: team.lead_groups?.join("\n") ?? "",
  member_groups: team.member_groups?.join("\n") ?? "",
});

function SpendLimit({ initial, currency, models }) {
  const [text, setText] = useState(initial);
  const unpriced = models.here.filter(({ prices }) => !prices).map(({ name }) => `“${name}”`);
  const hint =
    text &&
    unpriced.length > 0 &&
    html`<span class="warn">The team then cannot use ${unpriced.join(" or ")}, until you set prices
      on the Models page.</span>`;
  return html`<${Field} name="spend_limit" label="Spend limit (${currency})" inputmode="decimal"
    placeholder="No limit" value=${text} onValue=${setText} hint=${hint} />`;
}

/** `onSave` gets only what has changed. */
export function TeamForm({ of: team = {}, me, may, models, onSave, ...dialog }) {
  const before = texts(team);
  const field = (name, label, more) =>
    html`<${Field} name=${name} label=${label} defaultValue=${before[name]} ...${more} />`;
  const limit = ([name, label]) =>
    field(name, label, { type: "number", min: 0, placeholder: "No limit" });
  const groups = (name, label) =>
    field(name, `${label}, one on a line`, { as: "textarea", rows: 2, placeholder: "None" });
  const period = team.id ? before.budget_period : "month";
  return html`
    <${Dialog} onSubmit=${(form) => onSave(changedFields(form, before, PARSERS))} ...${dialog}>
      ${!team.id && field("name", "Name", { required: true })}
      <div class="pairs">
        <${SpendLimit} initial=${before.spend_limit} currency=${me.currency} models=${models} />
        ${limit(["token_budget", "Token budget"])}
        ${field("budget_period", "The budgets renew", { options: PERIODS, defaultValue: period })}
        ${field("alert_at", "Alerts (% of a budget)", { placeholder: "None" })}
      </div>
      ${field("webhook_url", "Webhook for the alerts", {
        type: "url",
        placeholder: "None",
        hint: team.webhook_url && "Another URL gets a new signing secret.",
      })}
      <div class="pairs">
        ${groups("lead_groups", "Leads' groups")}
        ${groups("member_groups", "Members' groups")}
        ${Object.entries(RATES).map(limit)}
        ${field("weight", "Share of the GPU", { type: "number", step: "any", placeholder: "Each key's own" })}
      </div>
      <${AllowedModels} initial=${before.models} ...${{ may, models }} />
    <//>
  `;
}
