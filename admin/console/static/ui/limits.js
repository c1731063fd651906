// The limits of a key or a team, and bars of what it has used of its budgets.
import { integer, short } from "../format.js";
import { money, roundMoney } from "../money.js";
import { html } from "../preact.js";
import { Bar } from "./charts.js";
import { Card, Facts } from "./layout.js";

const NAMED_MODELS = 3;

/** Words to follow an amount, such as " this month". They are empty for a budget for life. */
export const during = (period) =>
  period === "day" ? " today" : period && period !== "life" ? ` this ${period}` : "";

function Meter({ used, limit, isRefusing, label, text }) {
  const tone = isRefusing || used >= limit ? "bad" : used >= 0.8 * limit ? "warn" : "accent";
  return html`
    <${Bar} values=${[used]} total=${limit} label=${label} colours=${[`var(--${tone})`]} />
    <small>${text}</small>
  `;
}

export function Budget({ of: account, currency }) {
  const { budget_used: used, token_budget: budget, spent, spend_limit: limit = null } = account;
  if (budget === null && limit === null) return html`<span class="quiet">No budget</span>`;
  const when = during(account.budget_period);
  // With two budgets, nothing says which of them refuses.
  const isRefusing = account.is_refusing && (budget === null || limit === null);
  const cost = (format) => `${format(spent)} of ${money(limit)} ${currency}${when}`;
  return html`
    ${
      budget !== null &&
      html`<${Meter} used=${used} limit=${budget} text="${short(used)} of ${short(budget)} tokens${when}"
        isRefusing=${isRefusing} label="${integer(used)} of ${integer(budget)} tokens" />`
    }
    ${
      limit !== null &&
      html`<${Meter} used=${Number(spent)} limit=${Number(limit)} text=${cost(roundMoney)}
        isRefusing=${isRefusing} label=${cost(money)} />`
    }
    ${account.is_refusing && html`<span class="badge bad">Refusing requests</span>`}
  `;
}

function modelLimit(models) {
  if (!models.length) return "No model";
  const more = models.length - NAMED_MODELS;
  return `Only ${models.slice(0, NAMED_MODELS).join(", ")}${more > 0 ? ` and ${more} more` : ""}`;
}

/** A table's cell of every limit but the budgets. */
export function limits(account) {
  const given = [
    account.requests_per_minute && `${short(account.requests_per_minute)} requests/min`,
    account.tokens_per_minute && `${short(account.tokens_per_minute)} tokens/min`,
    account.max_concurrent && `${short(account.max_concurrent)} at once`,
    account.models && modelLimit(account.models),
  ].filter(Boolean);
  return (given.length ? given : ["None"]).map((text) => html`<small>${text}</small>`);
}

/** Every limit in full, followed by the `more` facts. */
export function LimitsCard({ of: account, currency, more, ...card }) {
  const limit = (name) => (account[name] === null ? "No limit" : integer(account[name]));
  const facts = {
    Budget: html`<div class="meters"><${Budget} of=${account} currency=${currency} /></div>`,
    Used: `${integer(account.budget_used)} tokens and ${money(account.spent)} ${currency}${
      during(account.budget_period) || " in all"
    }`,
    "Requests a minute": limit("requests_per_minute"),
    "Tokens a minute": limit("tokens_per_minute"),
    "Requests at once": limit("max_concurrent"),
    Models: account.models ? account.models.join(", ") || "None" : "All",
  };
  return html`<${Card} ...${card}><${Facts} of=${{ ...facts, ...more }} /><//>`;
}
