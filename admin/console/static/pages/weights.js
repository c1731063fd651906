// The page of weight versions and pausing.
import { call, path, withQuery } from "../api.js";
import { usePages, useQuery } from "../hooks.js";
import { isUnloaded } from "../models.js";
import { html, useState } from "../preact.js";
import { Confirm, Dialog, Field, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, Notice, When } from "../ui/layout.js";
import { ModelSelect } from "../ui/model-fields.js";
import { PagedTable, actions } from "../ui/table.js";

const AT_PAUSE = {
  in_place: "Wait, and keep their KV",
  retract: "Wait, and compute their KV again",
  abort: "End",
};
const AT_CHANGE = {
  wait: "Finish first, on the old weights",
  recompute: "Go on, with their KV computed again",
  in_place: "Go on, with their old KV",
  abort: "End",
};

const Choose = ({ text, options, ...dialog }) => html`
  <${Dialog} isDanger ...${dialog}>
    <p>${text}</p>
    <${Field} label="Running requests" name="choice" options=${options} />
  <//>
`;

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
  const generation = onlyOf(model, useQuery(withQuery("generation", { model }), { every: 2 }));
  const [dialog, open] = useDialog();
  const { paused, staged_version: staged } = generation.data ?? {};

  async function change(method, route, body, outcome) {
    await call(method, route, { body }).finally(() =>
      [versions, groups, generation].forEach((one) => one.reload()),
    );
    showToast(outcome);
  }
  const pause = open(Choose, {
    title: `Pause generation${ofModel}?`,
    text: `No tenant gets a token${ofModel} until you resume. New requests wait.`,
    options: AT_PAUSE,
    verb: "Pause",
    onSubmit: (form) =>
      change(
        "POST",
        "generation/pause",
        { model, mode: form.get("choice") },
        "Generation is paused.",
      ),
  });
  const resume = open(Confirm, {
    title: `Resume generation${ofModel}?`,
    text: `If a trainer paused it, what that has sent so far${staged ? `, as “${staged}”,` : ""} is committed.`,
    verb: "Resume",
    isDanger: Boolean(staged),
    onSubmit: () =>
      change("POST", withQuery("generation/resume", { model }), {}, "Generation goes on."),
  });
  const activate = ({ id, version }) =>
    open(Choose, {
      title: `Activate the version “${version}”${ofModel}?`,
      text: "It replaces the weights for every tenant, and empties the prefix cache.",
      options: AT_CHANGE,
      verb: "Activate",
      onSubmit(form) {
        const outcome = `“${version}” is ${paused ? "staged until you resume" : "active"}.`;
        return change(
          "POST",
          path`weight-versions/${id}/activate`,
          { model, running_requests: form.get("choice") },
          outcome,
        );
      },
    });
  const leave = ({ name }) =>
    open(Confirm, {
      title: `Leave the group “${name}”?`,
      text: "Its trainer can send no more weights until it makes the group again.",
      verb: "Leave",
      onSubmit: () =>
        change("DELETE", path`weight-groups/${name}`, undefined, `“${name}” is gone.`),
    });

  function choice(one) {
    if (one.active) return html`<${Badge} of="active" />`;
    if (!one.restorable) return html`<span class="quiet">No copy is kept</span>`;
    return html`<button aria-label="Activate ${one.version}"
      onClick=${activate(one)}>Activate</button>`;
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
        html`<button class=${paused && "primary"} onClick=${paused ? resume : pause}>
        ${paused ? "Resume" : "Pause"} generation
      </button>`
      }
    <//>
    <${Notice} tone="warn">${paused && `Generation${ofModel} is paused, and requests wait.`}<//>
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
