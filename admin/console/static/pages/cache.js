// The page that flushes the prefix cache.
import { call } from "../api.js";
import { counted, integer } from "../format.js";
import { usePages } from "../hooks.js";
import { sumOf } from "../models.js";
import { html, useState } from "../preact.js";
import { Confirm, Field, Form, showToast, useDialog } from "../ui/forms.js";
import { Card, When } from "../ui/layout.js";
import { ModelSelect } from "../ui/model-fields.js";
import { PagedTable } from "../ui/table.js";

function target({ tenant, tenant_name, adapter, model }) {
  const owner = tenant ? `the tenant “${tenant_name ?? tenant}”` : "all tenants";
  const parts = [model && `on the model “${model}”`, adapter && `with the adapter “${adapter}”`];
  return [owner, ...parts].filter(Boolean).join(", ");
}

export function Cache({ status, models }) {
  const pages = usePages("cache-flushes");
  const [dialog, open] = useDialog();
  const [error, setError] = useState();
  function ask(form) {
    setError(null);
    const given = [...form].map(([name, text]) => [name, text.trim() || null]);
    const body = Object.fromEntries(given);
    open(Confirm, {
      title: `Flush the cache of ${target(body)}?`,
      text: "Prefixes go from every tier, and are computed again when they next come.",
      verb: "Flush",
      async onSubmit() {
        try {
          const flush = await call("POST", "cache-flushes", { body });
          showToast(`${counted(flush.tokens_freed, "token")} freed.`);
          pages.reload();
        } catch (error) {
          if (!form.has(error.param)) throw error;
          setError(error); // Its field is behind the dialog, which closes.
        }
      },
    })();
  }
  const columns = [
    ["Flushed", (flush) => html`<${When} time=${flush.created_at} />`],
    ["Of", target, "text"],
    ["Tiers", (flush) => flush.tiers?.join(", ") ?? "All"],
    ["Tokens freed", (flush) => integer(flush.tokens_freed), "number"],
  ];
  const cached = models.areSeveral
    ? sumOf(models.here, "kv_tokens_cached")
    : status?.kv_tokens_cached;
  const held =
    cached != null && html`<span class="quiet">${counted(cached, "token")} cached</span>`;
  return html`
    <${Card} title="Prefix cache" actions=${held}>
      <${Form} class="row fields" error=${error} onSubmit=${ask}>
        <${ModelSelect} models=${models} offersAll />
        <${Field} label="Tenant" name="tenant" placeholder="All" />
        <${Field} label="Adapter" name="adapter" placeholder="All" />
        <button class="danger">Flush…</button>
      <//>
      <${PagedTable} label="Flushes" pages=${pages} columns=${columns}
        empty="It has never been flushed." />
    <//>
    ${dialog}
  `;
}
