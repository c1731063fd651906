// The page of profiling sessions.
import { call, download, path } from "../api.js";
import { counted, duration, dateTime, percent, integer } from "../format.js";
import { useAction, usePages } from "../hooks.js";
import { html, useState } from "../preact.js";
import { Bar } from "../ui/charts.js";
import { Check, Confirm, Field, Form, useDialog } from "../ui/forms.js";
import { Badge, Card, Heading, When } from "../ui/layout.js";
import { ModelSelect } from "../ui/model-fields.js";
import { PagedTable, Table, actions } from "../ui/table.js";
import { Cache } from "./cache.js";

const STAGES = { all: "All steps", prompt: "Prompt steps", decode: "Decode steps" };
const KERNELS = 10;

function Summary({ of: profile, model }) {
  const [stage, setStage] = useState("all");
  const { steps, wall_ms, idle_share, top_kernels } =
    profile.summary.stages?.[stage] ?? profile.summary;
  const bar = ({ share }) =>
    html`<${Bar} isTall values=${[share]} total=${top_kernels[0].share} label=${percent(share)} />`;
  const columns = [
    ["Kernel", (kernel) => html`<code>${kernel.name}</code>`, "text"],
    ["Share of the busy time", bar, "wide"],
    ["Share", (kernel) => percent(kernel.share), "number"],
    ["Time", (kernel) => duration(kernel.total_ms), "number"],
    ["Calls", (kernel) => integer(kernel.calls), "number"],
  ];
  const choice = ([name, label]) =>
    html`<button class="slim" aria-pressed=${name === stage}
      onClick=${() => setStage(name)}>${label}</button>`;
  return html`
    <${Card} title="Summary of ${dateTime(profile.created_at)}${model ? `, on “${model}”` : ""}"
      actions=${profile.by_stage && Object.entries(STAGES).map(choice)}>
      <p class="quiet">
        ${counted(steps, "step")} in ${duration(wall_ms)}. The device was idle for ${percent(idle_share)} of it.
      </p>
      <${Table} label="Kernels" rows=${top_kernels.slice(0, KERNELS)} columns=${columns}
        empty="No step ran while it recorded." />
    <//>
  `;
}

function Sessions({ models }) {
  const pages = usePages("profiles", {}, 2);
  const [chosen, choose] = useState();
  const [dialog, open] = useDialog();
  const action = useAction();
  const done = pages.data?.data.filter((profile) => profile.summary) ?? [];
  const shown = done.find((profile) => profile.id === chosen) ?? done[0];

  const change = (method, route, body) => call(method, route, { body }).finally(pages.reload);
  function start(form) {
    const body = {
      model: form.get("model"),
      num_steps: Number(form.get("num_steps")) || null,
      by_stage: form.has("by_stage"),
    };
    choose(null);
    action.run(() => change("POST", "profiles", body));
  }
  function buttons({ id, status, created_at }) {
    const run = (work) => () => action.run(work);
    if (status === "running") {
      return html`<button
        onClick=${run(() => change("POST", path`profiles/${id}/stop`))}>Stop</button>`;
    }
    const remove = open(Confirm, {
      title: `Delete the profile of ${dateTime(created_at)}?`,
      text: "Its trace goes with it.",
      verb: "Delete",
      onSubmit: () => change("DELETE", path`profiles/${id}`),
    });
    return html`
      ${
        status === "done" &&
        html`
        <button aria-pressed=${id === shown?.id} onClick=${() => choose(id)}>Summary</button>
        <button onClick=${run(() => download(path`profiles/${id}/trace`, `${id}.trace.json.gz`))}>Download</button>
      `
      }
      <button class="danger" onClick=${remove}>Delete</button>
    `;
  }
  const note = (profile) =>
    profile.error ?? (profile.status === "running" && "It records while requests run.");
  const modelOf = ({ model }) => (model === "default" ? models.here[0].name : model);
  const columns = [
    ["Started", (profile) => html`<${When} time=${profile.created_at} />`],
    [
      "Status",
      (profile) => html`<${Badge} of=${profile.status} /><small>${note(profile)}</small>`,
      "text",
    ],
    models.areSeveral && ["Model", modelOf, "text"],
    ["Node", (profile) => profile.node, "text"],
    ["Steps", (profile) => integer(profile.summary?.steps), "number"],
    actions(buttons),
  ];
  return html`
    <${Card} title="Profiles">
      <${Form} class="row fields" error=${action.error} onSubmit=${start}>
        <${ModelSelect} models=${models} />
        <${Field} label="Steps to record" name="num_steps" type="number" min="1" defaultValue="20"
          placeholder="Until stopped" />
        <button class="primary">Start a profile</button>
        <${Check} name="by_stage" label="Separate prefill and decode steps" />
      <//>
      <${PagedTable} label="Profiles" pages=${pages} columns=${columns}
        empty="No profile has been taken." />
    <//>
    ${
      shown &&
      html`<${Summary} key=${shown.id} of=${shown}
      model=${models.areSeveral && modelOf(shown)} />`
    }
    ${dialog}
  `;
}

export const Profiles = ({ may, models, status }) => html`
  <${Heading} title="Profiles and cache"
    about="Where the engine's time goes, and what it remembers." />
  ${may("admin") && html`<${Sessions} models=${models} />`}
  <${Cache} status=${status.data} models=${models} />
`;
