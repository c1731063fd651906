// The page of weight versions and pausing.
import { call, path } from "../api.js";
import { usePages, useQuery } from "../hooks.js";
import { html } from "../preact.js";
import { Confirm, Dialog, Field, showToast, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, Notice, When } from "../ui/layout.js";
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

export function Weights({ status }) {
  const versions = usePages("weight-versions", {}, 3);
  const groups = usePages("weight-groups", {}, 3);
  const generation = useQuery("generation", { every: 2 });
  const [dialog, open] = useDialog();
  const { paused, staged_version: staged } = generation.data ?? {};

  async function change(method, route, body, outcome) {
    await call(method, route, { body }).finally(() =>
      [versions, groups, generation].forEach((one) => one.reload()),
    );
    showToast(outcome);
  }
  const pause = open(Choose, {
    title: "Pause generation?",
    text: "No tenant gets a token until you resume. New requests wait.",
    options: AT_PAUSE,
    verb: "Pause",
    onSubmit: (form) =>
      change("POST", "generation/pause", { mode: form.get("choice") }, "Generation is paused."),
  });
  const resume = open(Confirm, {
    title: "Resume generation?",
    text: `If a trainer paused it, what that has sent so far${staged ? `, as “${staged}”,` : ""} is committed.`,
    verb: "Resume",
    isDanger: Boolean(staged),
    onSubmit: () => change("POST", "generation/resume", {}, "Generation goes on."),
  });
  const activate = ({ id, version }) =>
    open(Choose, {
      title: `Activate the version “${version}”?`,
      text: "It replaces the weights for every tenant, and empties the prefix cache.",
      options: AT_CHANGE,
      verb: "Activate",
      onSubmit(form) {
        const outcome = `“${version}” is ${paused ? "staged until you resume" : "active"}.`;
        return change(
          "POST",
          path`weight-versions/${id}/activate`,
          { running_requests: form.get("choice") },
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
      ${
        generation.data &&
        html`<button class=${paused && "primary"} onClick=${paused ? resume : pause}>
        ${paused ? "Resume" : "Pause"} generation
      </button>`
      }
    <//>
    <${Notice} tone="warn">${paused && "Generation is paused, and requests wait."}<//>
    <${Notice} tone="warn">${status.data?.weights_warning}<//>
    <${Card} title="Versions">
      <${PagedTable} label="Versions" pages=${versions} columns=${versionColumns}
        empty="No version is on record." />
    <//>
    <${Card} title="Trainers' groups">
      <${PagedTable} label="Groups" pages=${groups} columns=${groupColumns}
        empty="No trainer has joined. One does so through /init_weights_update_group." />
    <//>
    ${dialog}
  `;
}
