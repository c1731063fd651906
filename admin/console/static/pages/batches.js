// The page of all tenants' batches.
import { call, path } from "../api.js";
import { short, tenantOf, integer } from "../format.js";
import { usePages } from "../hooks.js";
import { html } from "../preact.js";
import { Bar } from "../ui/charts.js";
import { Confirm, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, When } from "../ui/layout.js";
import { PagedTable, actions } from "../ui/table.js";

function Progress({ of: { total, completed, failed, error } }) {
  if (error) return html`<span class="bad">${error}</span>`;
  const label = `${integer(completed + failed)} of ${integer(total)} rows${failed ? `, ${integer(failed)} failed` : ""}`;
  return html`
    <${Bar} values=${[completed, failed]} total=${total} label=${label}
      colours=${["var(--accent)", "var(--bad)"]} />
    <small>${label}</small>
  `;
}

export function Batches({ may }) {
  const pages = usePages("batches", {}, 2);
  const [dialog, open] = useDialog();
  const cancel = (batch) =>
    open(Confirm, {
      title: `Cancel the batch ${batch.id} of “${tenantOf(batch)}”?`,
      text: "Rows that have finished stay in its results. The others never run.",
      verb: "Cancel the batch",
      dismiss: "Let it run",
      async onSubmit() {
        await call("POST", path`batches/${batch.id}/cancel`).finally(pages.reload);
        showToast("The batch is being cancelled.");
      },
    });
  const isOpen = (batch) => ["validating", "in_progress"].includes(batch.status);
  const columns = [
    ["Batch", (batch) => html`<code>${batch.id}</code><small>${batch.endpoint}</small>`],
    ["Tenant", tenantOf, "text"],
    ["Status", (batch) => html`<${Badge} of=${batch.status} />`],
    ["Progress", (batch) => html`<${Progress} of=${batch} />`, "text"],
    ["Tokens", (batch) => short(batch.tokens), "number"],
    ["Made", (batch) => html`<${When} time=${batch.created_at} />`],
    may("admin") &&
      actions(
        (b) =>
          isOpen(b) &&
          html`<button class="danger" aria-label="Cancel ${b.id}"
            onClick=${cancel(b)}>Cancel</button>`,
      ),
  ];
  return html`
    <${Heading} title="Batches" about="Files of requests, which run on spare capacity." />
    <${Card}>
      <${PagedTable} label="Batches" pages=${pages} columns=${columns}
        empty=${html`No batches yet. Tenants start one with <code>appliance batch run FILE</code>.`} />
    <//>
    ${dialog}
  `;
}
