// The banner of budgets that have reached a threshold, and of webhooks that did not arrive.
import { withQuery } from "../api.js";
import { counted, integer } from "../format.js";
import { useQuery } from "../hooks.js";
import { useKeptState } from "../kept-state.js";
import { money } from "../money.js";
import { html } from "../preact.js";
import { during } from "./limits.js";

const SHOWN = 3;

/** A threshold as a percentage, without the noise of binary fractions. */
export const toPercent = (share) => +(100 * share).toPrecision(12);

function reached(alert, currency) {
  const budget =
    alert.budget === "spend_limit"
      ? `spend limit of ${money(alert.limit)} ${currency}`
      : `budget of ${integer(Number(alert.limit))} tokens`;
  const isSpent = alert.threshold === 1;
  const share = isSpent ? "used up" : `reached ${toPercent(alert.threshold)}% of`;
  return {
    id: alert.id,
    tenant: alert.tenant,
    tone: isSpent ? "bad" : "warn",
    text: ` has ${share} its ${budget}${during(alert.period)}.`,
  };
}

const undelivered = ({ id, tenant, threshold, delivery, delivery_error }) => ({
  id: `${id} ${delivery}`,
  tenant,
  tone: "bad",
  text: ` did not get its ${toPercent(threshold)}% alert: ${delivery_error}. ${
    delivery === "failed" ? "It will not be sent again." : "It will be sent again."
  }`,
});

/** The highest alert of each budget, the highest first. */
function highest(alerts) {
  const sorted = alerts.toSorted((a, b) => b.threshold - a.threshold);
  const byBudget = Map.groupBy(sorted, ({ tenant, budget }) => `${budget} ${tenant}`);
  return [...byBudget.values()].map(([alert]) => alert);
}

export function BudgetAlerts({ me, may }) {
  const mayRead = ["metrics", "tenant", "member"].some(may);
  const alerts = useQuery(mayRead && "alerts?limit=1000", { every: 10 }).data?.data ?? [];
  const [dismissed, setDismissed] = useKeptState(me, "dismissed-alerts", []);
  const failures = may("admin") ? alerts.filter((alert) => alert.delivery_error) : [];
  const notes = [
    ...highest(alerts).map((alert) => reached(alert, me.currency)),
    ...highest(failures).map(undelivered),
  ].filter(({ id }) => !dismissed.includes(id));
  if (!notes.length) return null;

  const team = (tenant) =>
    may("admin")
      ? html`<a href="#${withQuery("teams", { tenant })}">“${tenant}”</a>`
      : `“${tenant}”`;
  const line = ({ id, tenant, tone, text }) =>
    html`<p key=${id} class=${tone}>The team ${team(tenant)}${text}</p>`;
  function dismiss() {
    setDismissed([...dismissed, ...notes.map(({ id }) => id)]);
    document.querySelector("h1").focus();
  }
  const rest = notes.slice(SHOWN);
  return html`
    <section class="notice banner ${notes[0].tone}" aria-label="Budget alerts">
      <div role="status">
        ${notes.slice(0, SHOWN).map(line)}
        ${
          rest.length > 0 &&
          html`<details><summary>${counted(rest.length, "more alert")}</summary>${rest.map(line)}</details>`
        }
      </div>
      <button class="slim" aria-label="Dismiss the alerts" onClick=${dismiss}>Dismiss</button>
    </section>
  `;
}
