// The totals and the columns that every report of usage has.
import { integer, percent, short } from "../format.js";
import { money, roundMoney } from "../money.js";
import { html } from "../preact.js";
import { Stat } from "./layout.js";

const count = (title, name) => [title, (row) => integer(row[name]), "number"];

export const figureColumns = (currency) => [
  count("Requests", "requests"),
  count("Prompt tokens", "prompt_tokens"),
  count("Of them cached", "cached_tokens"),
  count("Output tokens", "completion_tokens"),
  ["Total tokens", (row) => integer(row.prompt_tokens + row.completion_tokens), "number"],
  [`Cost (${currency})`, (row) => money(row.cost), "number"],
];

/** Keys may share a name, so each has its id below. */
export const keyCell = ({ key_name: name, key_id: id }) =>
  html`${name}${name !== id && html`<small><code>${id}</code></small>`}`;

function costNote(cost, currency) {
  return roundMoney(cost) === money(cost) ? currency : `${currency}; exactly ${money(cost)}`;
}

export const Totals = ({ of: total, currency }) => html`
  <dl class="stats">
    <${Stat} label="Requests" value=${short(total?.requests)}
      note=${total && `${integer(total.aborted_requests)} aborted`} />
    <${Stat} label="Prompt tokens" value=${short(total?.prompt_tokens)}
      note=${total && `${percent(total.cached_tokens / (total.prompt_tokens || 1))} cached`} />
    <${Stat} label="Output tokens" value=${short(total?.completion_tokens)}
      note=${total && `${short(total.completion_tokens / (total.requests || 1))} a request`} />
    <${Stat} label="Cost" value=${total ? roundMoney(total.cost) : "–"}
      note=${total && costNote(total.cost, currency)} />
  </dl>
`;
