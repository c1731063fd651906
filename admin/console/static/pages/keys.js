// The page of API keys: all for an admin, the team's for a lead, and their own for a member.
import { call, path, session } from "../api.js";
import { dateTime, short } from "../format.js";
import { usePages, useDebounced } from "../hooks.js";
import { roundMoney } from "../money.js";
import { html, useState } from "../preact.js";
import { Confirm, Search, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, When } from "../ui/layout.js";
import { Budget, during, limits } from "../ui/limits.js";
import { personName } from "../ui/person-name.js";
import { PagedTable, actions } from "../ui/table.js";
import { Reveal, Rotate, isPast } from "./key-dialogs.js";
import { KeyForm } from "./key-form.js";

const identity = (key, me) => html`
  <strong>${key.name}</strong>
  ${key.owner && key.owner !== me.person?.id && html`<small>Of ${personName(key.owner_name)}</small>`}
  <small><code>${key.prefix && `${key.prefix}…`}</code></small>
  <small><code>${key.id}</code></small>
  ${
    key.grace_ends_at &&
    html`<small class="warn">The old secret works until ${dateTime(key.grace_ends_at)}</small>`
  }
`;

const tenant = (key) =>
  key.tenant === key.id ? html`<span class="quiet">Its own</span>` : key.tenant;

const used = (key, currency) => html`
  ${short(key.budget_used)} tokens
  <small>${roundMoney(key.spent)} ${currency}${during(key.budget_period) || " in all"}</small>
`;

function lastUse({ last_used_at, expires_at, lapses_at }) {
  if (isPast(expires_at)) return html`<${Badge} of="expired" />`;
  if (isPast(lapses_at))
    return html`<${Badge} of="expired" /><small>Until its owner signs in</small>`;
  return html`
    <${When} time=${last_used_at} otherwise="Never" />
    ${expires_at && html`<small>Expires <${When} time=${expires_at} /></small>`}
    ${lapses_at && html`<small>Lapses <${When} time=${lapses_at} /></small>`}
  `;
}

function about(may, me) {
  if (may("admin")) return "Who may call, and how much.";
  if (may("tenant")) return `The inference keys of “${me.tenant}”.`;
  return "Your own keys. They lapse unless you sign in again, which extends them all.";
}

export function Keys({ me, may, models, showSecret }) {
  const [search, setSearch] = useState("");
  const pages = usePages("keys", { search: useDebounced(search) }, 10);
  const [dialog, open] = useDialog({ may, models });

  function reveal(key) {
    showSecret(Reveal, key);
    pages.reload();
  }
  async function save(key, body) {
    if (!Object.keys(body).length) return showToast("Nothing has changed.");
    const { name } = await call("PATCH", path`keys/${key.id}`, { body });
    showToast(`The key “${name}” is saved.`);
    const isOwn = key.id === me.id;
    if (isOwn) session.recheck();
    if (!(isOwn && body.scopes)) pages.reload(); // Otherwise this page may be out of reach now.
  }
  async function replaceSecret(key, form) {
    const body = { grace_seconds: Number(form.get("grace")) };
    const rotated = await call("POST", path`keys/${key.id}/rotate`, { body, key: session.key() });
    if (key.id === me.id) session.keep(rotated.secret);
    reveal(rotated);
  }
  const create = open(KeyForm, {
    title: "New key",
    verb: "Create key",
    onSave: async (body) => reveal(await call("POST", "keys", { body })),
  });
  const edit = (key) =>
    open(KeyForm, {
      of: key,
      title: `Edit the key “${key.name}”`,
      verb: "Save",
      onSave: (body) => save(key, body),
    });
  const rotate = (key) =>
    open(Rotate, {
      of: key,
      onSubmit: (form) =>
        key.id === me.id ? session.renew(() => replaceSecret(key, form)) : replaceSecret(key, form),
    });
  const revoke = (key) =>
    open(Confirm, {
      title: `Revoke the key “${key.name}”?`,
      text: `It stops working at once, and its running requests end.${
        key.id === me.id ? " You are signed in with it." : ""
      }`,
      verb: "Revoke",
      async onSubmit() {
        await call("DELETE", path`keys/${key.id}`);
        showToast(`The key “${key.name}” is revoked.`);
        pages.reload();
      },
    });

  // A lead may not learn the secret of a person's own key.
  const mayRotate = (key) => may("admin") || (may("tenant") && !key.owner);
  const isAdmin = may("admin");
  const columns = [
    ["Name", (key) => identity(key, me), "text"],
    isAdmin && ["Tenant", tenant, "list"],
    isAdmin && ["Scopes", (key) => key.scopes.join(", "), "list"],
    !isAdmin && ["Used", (key) => used(key, me.currency)],
    ["Budget", (key) => html`<${Budget} of=${key} />`, "budget"],
    ["Limits", limits, "limits"],
    ["Last used", lastUse, "list"],
    actions(
      (key) => html`
        ${may("tenant") && html`<button aria-label="Edit ${key.name}" onClick=${edit(key)}>Edit</button>`}
        ${mayRotate(key) && html`<button aria-label="Rotate ${key.name}" onClick=${rotate(key)}>Rotate</button>`}
        <button class="danger" aria-label="Revoke ${key.name}"
          onClick=${revoke(key)}>Revoke</button>
      `,
    ),
  ];
  return html`
    <${Heading} title="Keys" about=${about(may, me)}>
      <${Search} label="Search keys" onValue=${setSearch} />
      <button class="primary" onClick=${create}>New key</button>
    <//>
    <${Card}>
      <${PagedTable} label="Keys" pages=${pages} columns=${columns}
        empty=${search ? "No key matches." : "No keys yet."} />
    <//>
    ${dialog}
  `;
}
