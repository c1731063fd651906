// The card of people who have signed in, whose own keys can be revoked all at once.
import { call, path, withQuery } from "../api.js";
import { counted, integer } from "../format.js";
import { useDebounced, usePages } from "../hooks.js";
import { html, useState } from "../preact.js";
import { Confirm, Search, showToast, useDialog } from "../ui/forms.js";
import { Card, When } from "../ui/layout.js";
import { personName } from "../ui/person-name.js";
import { PagedTable, actions } from "../ui/table.js";

/** With no `tenant`, it has the people of all teams. */
export function People({ tenant, onRevoked }) {
  const [search, setSearch] = useState("");
  const pages = usePages("people", { tenant, search: useDebounced(search) }, 30);
  const [dialog, open] = useDialog();
  const where = tenant ? `in “${tenant}”` : "in all teams";
  const revoke = (person) =>
    open(Confirm, {
      title: `Revoke the keys of ${person.name}?`,
      text: `This ends their ${counted(person.num_keys, "key")} and their sessions ${where} at once.
        They can sign in and make new keys for as long as they are in a team's group.`,
      verb: "Revoke all",
      async onSubmit() {
        await call("DELETE", withQuery(path`people/${person.id}/keys`, { tenant }));
        showToast(`The keys of ${person.name} are revoked.`);
        pages.reload();
        onRevoked();
      },
    });
  const columns = [
    ["Name", (person) => html`<strong>${personName(person.name)}</strong>`, "text"],
    ["Last signed in", (person) => html`<${When} time=${person.signed_in_at} />`],
    ["Keys", (person) => integer(person.num_keys), "number"],
    actions(
      (person) => html`<button class="danger" aria-label="Revoke all keys of ${person.name}"
        onClick=${revoke(person)}>Revoke all keys</button>`,
    ),
  ];
  return html`
    <${Card} title="People" actions=${html`<${Search} label="Search people" onValue=${setSearch} />`}>
      <${PagedTable} label="People" pages=${pages} columns=${columns}
        empty=${search ? "No one matches." : "No one has signed in with a company account yet."} />
    <//>
    ${dialog}
  `;
}
