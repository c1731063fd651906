// The page of weight versions and pausing.
import { call, path, withQuery } from "../api.js";
import { usePages, useQuery } from "../hooks.js";
import { isUnloaded } from "../models.js";
import { html, useState } from "../preact.js";
import { Confirm, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, Notice, When } from "../ui/layout.js";
import { ModelSelect } from "../ui/model-fields.js";
import { PagedTable, actions } from "../ui/table.js";
import { Activate, Pause, Resume, Withdraw, describePending } from "./weight-dialogs.js";

/** An answer without what it still holds of the model that was chosen before. */
function onlyOf(model, answer) {
  const asked = new URLSearchParams(answer.route?.split("?")[1]).get("model");
  return asked === (model ?? null) ? answer : { ...answer, data: null, error: null };
}

export function Weights({ models, status }) {
  const [chosen, choose] = useState();
  const added = models.here.find(({ name, is_default }) => name === chosen && !is_default);
  const shown = added ?? models.here[0];
  const model = added?.name;
  const ofModel = models.areSeveral ? ` of “${shown.name}”` : "";
  const versions = onlyOf(model, usePages("weight-versions", { model }, 3));
  const groups = usePages("weight-groups", {}, 3);
  const generation = onlyOf(model, useQuery(withQuery("generation", { model }), { every: 1 }));
  const { paused, pending } = generation.data ?? {};
  const onDone = () => [versions, groups, generation].forEach((answer) => answer.reload());
  const [dialog, open] = useDialog({ model, ofModel, pending, onDone });
  const leave = ({ name }) =>
    open(Confirm, {
      title: `Leave the group “${name}”?`,
      text: "Its trainer can send no more weights until it makes the group again.",
      verb: "Leave",
      dismiss: "Stay",
      async onSubmit() {
        await call("DELETE", path`weight-groups/${name}`).finally(onDone);
        showToast(`“${name}” is gone.`);
      },
    });

  function choice(one) {
    if (one.active) return html`<${Badge} of="active" />`;
    if (one.version === pending?.version) return html`<${Badge} of="pending" />`;
    if (!one.restorable) return html`<span class="quiet">No copy is kept</span>`;
    return html`<button aria-label="Activate ${one.version}"
      onClick=${open(Activate, { of: one })}>Activate</button>`;
  }
  const versionColumns = [
    ["Version", (one) => html`<strong>${one.version}</strong>`, "text"],
    ["Source", (one) => one.source, "text"],
    ["Checksum", (one) => html`<code title=${one.checksum}>${one.checksum?.slice(0, 12)}</code>`],
    ["Made", (one) => html`<${When} time=${one.created_at} />`],
    actions(choice),
  ];
  const groupColumns = [
    [
      "Group",
      (group) => html`<strong>${group.name}</strong><small class="bad">${group.error}</small>`,
      "text",
    ],
    ["State", (group) => html`<${Badge} of=${group.status} />`],
    ["Trainer", (group) => `${group.master_address}:${group.master_port}`],
    ["Rank", (group) => `${group.rank_offset} of ${group.world_size}, over ${group.backend}`],
    ["Joined", (group) => html`<${When} time=${group.created_at} />`],
    actions(
      (group) =>
        html`<button class="danger" aria-label="Leave ${group.name}"
          onClick=${leave(group)}>Leave</button>`,
    ),
  ];
  return html`
    <${Heading} title="Weights" about="What trainers have pushed, and what is served.">
      <${ModelSelect} models=${models} isInline value=${shown?.name} onValue=${choose} />
      ${
        generation.data &&
        html`<button class=${paused && "primary"} onClick=${open(paused ? Resume : Pause)}>
        ${paused ? "Resume" : "Pause"} generation
      </button>`
      }
    <//>
    <${Notice} tone="warn">${paused && `Generation${ofModel} is paused, and requests wait.`}<//>
    ${
      pending &&
      html`<div class="notice warn row apart" role="status">
        ${describePending(pending)}
        <button class="slim" onClick=${open(Withdraw, { of: pending })}>Withdraw</button>
      </div>`
    }
    <${Notice} tone="warn">${(added ?? status.data)?.weights_warning}<//>
    <${Notice} tone="warn">
      ${added && isUnloaded(added) && `“${model}” is unloaded. Wake it on the Models page to work on its weights.`}
    <//>
    <${Card} title="Versions">
      <${PagedTable} label="Versions" pages=${versions} columns=${versionColumns}
        empty="No version is on record." />
    <//>
    ${
      !added &&
      html`<${Card} title="Trainers' groups">
        <${PagedTable} label="Groups" pages=${groups} columns=${groupColumns}
          empty="No trainer has joined. One does so through /init_weights_update_group." />
      <//>`
    }
    ${dialog}
  `;
}
