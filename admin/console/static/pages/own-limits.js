// The page on which anyone sees their own limits, their team's, and what they have used.
import { dateTime } from "../format.js";
import { usePages, useQuery } from "../hooks.js";
import { html } from "../preact.js";
import { Card, Heading, Loaded } from "../ui/layout.js";
import { LimitsCard } from "../ui/limits.js";
import { PagedTable } from "../ui/table.js";
import { figureColumns } from "../ui/usage-figures.js";

export function OwnLimits({ me }) {
  const { currency, person } = me;
  const answer = useQuery("me/limits", { every: 10 });
  const since = `${new Date().toISOString().slice(0, 7)}-01T00:00:00Z`;
  const pages = usePages("me/usage", { since, group_by: "model", order: "tokens" }, 30);
  const keyFacts = (key) => ({
    Scopes: key.scopes.join(", "),
    Expires: key.expires_at && dateTime(key.expires_at),
    Lapses: key.lapses_at && `${dateTime(key.lapses_at)}, unless its owner signs in`,
  });
  const cards = ({ key, tenant }) => html`
    <div class="columns">
      ${
        key &&
        !person &&
        html`<${LimitsCard} title="The key “${key.name}”" of=${key} currency=${currency}
          more=${keyFacts(key)} />`
      }
      ${tenant && html`<${LimitsCard} title="The team “${tenant.name}”" of=${tenant} currency=${currency} />`}
    </div>
  `;
  return html`
    <${Heading} title="My limits" about="A request must fit both its key's limits and its team's." />
    <${Loaded} answer=${answer}>${cards}<//>
    <${Card} title="${person ? "Your Playground's" : "This key's"} usage this month (UTC)">
      <${PagedTable} label="Own usage" pages=${pages} empty="Nothing was used in this month."
        columns=${[["Model", (row) => row.model, "text"], ...figureColumns(currency)]} />
    <//>
  `;
}
