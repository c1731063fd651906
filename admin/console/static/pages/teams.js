// The page of teams: the list for an admin, and one team in full, which is all that a lead sees.
import { call, path, withQuery } from "../api.js";
import { integer } from "../format.js";
import { useDebounced, usePages, useQuery } from "../hooks.js";
import { html, useState } from "../preact.js";
import { toPercent } from "../ui/budget-alerts.js";
import { Confirm, Dialog, Search, showToast, useDialog } from "../ui/forms.js";
import { Card, Heading, Loaded } from "../ui/layout.js";
import { Budget, LimitsCard, limits } from "../ui/limits.js";
import { Secret } from "../ui/snippets.js";
import { PagedTable, actions } from "../ui/table.js";
import { People } from "./people.js";
import { TeamForm } from "./team-form.js";

const WebhookSecret = ({ of: team, ...dialog }) => html`
  <${Dialog} title="The webhook of “${team.name}”" ...${dialog}>
    <p>Its receiver checks each alert's signature with this secret, as in Standard Webhooks. Copy it
      now: it cannot be shown again.</p>
    <${Secret} secret=${team.webhook_secret} noun="signing secret" />
  <//>
`;

/** An admin's dialog, and the handlers that open it. */
function useTeamActions({ me, may, models, showSecret }, onChange) {
  const [dialog, open] = useDialog({ me, may, models });
  function saved(team) {
    if (team.webhook_secret) showSecret(WebhookSecret, team);
    showToast(`The team “${team.name}” is saved.`);
    onChange();
  }
  const create = open(TeamForm, {
    title: "New team",
    verb: "Create team",
    onSave: async (body) => saved(await call("POST", "tenants", { body })),
  });
  const edit = (team) =>
    open(TeamForm, {
      of: team,
      title: `Edit the team “${team.name}”`,
      verb: "Save",
      async onSave(body) {
        if (!Object.keys(body).length) return showToast("Nothing has changed.");
        saved(await call("PATCH", path`tenants/${team.name}`, { body }));
      },
    });
  const remove = (team) =>
    open(Confirm, {
      title: `Delete the team “${team.name}”?`,
      text: "It must have no keys. Its people are signed out, and its usage stays in the statements.",
      verb: "Delete",
      async onSubmit() {
        await call("DELETE", path`tenants/${team.name}`);
        showToast(`The team “${team.name}” is deleted.`);
        onChange();
      },
    });
  return { dialog, create, edit, remove };
}

function Team({ name, ...page }) {
  const { me, may } = page;
  const answer = useQuery(path`tenants/${name}`, { every: 10 });
  const { dialog, edit } = useTeamActions(page, answer.reload);
  const isAdmin = may("admin");
  const facts = (team) => ({
    "Share of the GPU": team.weight ?? "Each key's own",
    Keys: integer(team.num_keys),
    Alerts: team.alert_at.map((share) => `${toPercent(share)}%`).join(", ") || "None",
    Webhook: isAdmin && (team.webhook_url ?? "None"),
    "Leads' groups": team.lead_groups.join(", ") || "None",
    "Members' groups": team.member_groups.join(", ") || "None",
  });
  const editButton = (team) =>
    isAdmin && html`<button aria-label="Edit ${name}" onClick=${edit(team)}>Edit</button>`;
  const cards = (team) => html`
    <${LimitsCard} title=${team.name} of=${team} currency=${me.currency} more=${facts(team)}
      actions=${editButton(team)} />
    <${People} tenant=${name} onRevoked=${answer.reload} />
  `;
  return html`
    <${Heading} title="Teams"
      about="${isAdmin ? "A" : "Your"} team's limits hold for all of its keys together.">
      ${isAdmin && html`<a class="button" href="#teams">All teams</a>`}
    <//>
    <${Loaded} answer=${answer}>${cards}<//>
    ${dialog}
  `;
}

function AllTeams(page) {
  const [search, setSearch] = useState("");
  const pages = usePages("tenants", { search: useDebounced(search) }, 10);
  const { dialog, create, edit, remove } = useTeamActions(page, pages.reload);
  const link = ({ name }) =>
    html`<a href="#${withQuery("teams", { tenant: name })}"><strong>${name}</strong></a>`;
  const groups = ({ lead_groups: leads, member_groups: members }) => html`
    ${leads.length > 0 && html`<small>Leads: ${leads.join(", ")}</small>`}
    ${members.length > 0 && html`<small>Members: ${members.join(", ")}</small>`}
    ${leads.length + members.length === 0 && html`<small>None</small>`}
  `;
  const columns = [
    ["Name", link, "text"],
    ["Keys", (team) => integer(team.num_keys), "number"],
    ["Budget", (team) => html`<${Budget} of=${team} currency=${page.me.currency} />`, "budget"],
    ["Limits", limits, "limits"],
    ["Groups", groups, "limits"],
    actions(
      (team) => html`
        <button aria-label="Edit ${team.name}" onClick=${edit(team)}>Edit</button>
        <button class="danger" aria-label="Delete ${team.name}"
          onClick=${remove(team)}>Delete</button>
      `,
    ),
  ];
  return html`
    <${Heading} title="Teams" about="A team is a tenant: its keys share its limits and its budgets.">
      <${Search} label="Search teams" onValue=${setSearch} />
      <button class="primary" onClick=${create}>New team</button>
    <//>
    <${Card}>
      <${PagedTable} label="Teams" pages=${pages} columns=${columns}
        empty=${search ? "No team matches." : "No teams yet."} />
    <//>
    <${People} onRevoked=${pages.reload} />
    ${dialog}
  `;
}

export function Teams({ tenant, ...page }) {
  const name = page.may("admin") ? tenant : page.me.tenant;
  return name
    ? html`<${Team} key=${name} name=${name} ...${page} />`
    : html`<${AllTeams} ...${page} />`;
}
