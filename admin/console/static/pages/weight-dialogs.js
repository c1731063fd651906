// The dialogs that activate and withdraw a weight version, and that pause and resume generation.
// `model` is for the API, and `ofModel` for titles. Both are empty for the only model.
import { call, path, withQuery } from "../api.js";
import { html } from "../preact.js";
import { Confirm, Dialog, Field, showFailure, showToast } from "../ui/forms.js";
import { explain } from "../wording.js";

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
const PENDING = {
  loading: "is loading.",
  staged: "is staged. It becomes active when generation resumes, or its trainer ends the update.",
  waiting: "is pending until the running requests finish. New requests are held meanwhile.",
};

const nameOf = (version) => (version ? `the version “${version}”` : "the unnamed version");
export const describePending = ({ version, status }) =>
  `T${nameOf(version).slice(1)} ${PENDING[status]}`;

const readGeneration = (model) => call("GET", withQuery("generation", { model }));

async function withdraw(model, version) {
  await call("POST", "generation/withdraw", { body: { model, version } });
  showToast(`You have withdrawn ${nameOf(version)}. The weights are as before.`);
}

/** Withdraws an activation once the engine has it. Returns false if it has ended before that. */
async function cancelActivation(activation, model, version) {
  let hasEnded = false;
  Promise.allSettled([activation]).then(() => (hasEnded = true));
  for (;;) {
    const isLastLook = hasEnded; // One that has ended may be staged.
    if ((await readGeneration(model)).pending?.version === version) {
      const isTooLate = (error) => (error.status === 409 ? false : Promise.reject(error));
      return withdraw(model, version).then(() => true, isTooLate);
    }
    if (isLastLook) return false;
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
}

export function Activate({ of: { id, version }, model, ofModel, pending, onDone, onClose }) {
  async function activate(form, signal) {
    const body = { model, running_requests: form.get("running_requests") };
    const activation = call("POST", path`weight-versions/${id}/activate`, { body });
    const cancel = new Promise((resolve) => signal.addEventListener("abort", resolve));
    await Promise.race([activation, cancel]);
    if (signal.aborted && (await cancelActivation(activation, model, version))) return;
    const { status } = await activation;
    const outcome = `“${version}” is ${status === "staged" ? "staged" : "active"}.`;
    if (signal.aborted) showFailure(`It was too late to cancel: ${outcome}`);
    else showToast(outcome);
  }
  return html`
    <${Dialog} title="Activate the version “${version}”${ofModel}?" verb="Activate" isDanger
      isCancellable onSubmit=${(...args) => activate(...args).finally(onDone)} onClose=${onClose}>
      <p>It replaces the weights for every tenant, and empties the prefix cache.</p>
      <${Field} label="Running requests" name="running_requests" options=${AT_CHANGE} />
      ${pending && html`<p class="notice warn" role="status">${describePending(pending)}</p>`}
    <//>
  `;
}

export const Withdraw = ({ of: { version }, model, ofModel, onDone, onClose }) => html`
  <${Confirm} title="Withdraw ${nameOf(version)}${ofModel}?" verb="Withdraw" dismiss="Keep it"
    text="The weights stay as they are. If a trainer sent it, that trainer's update fails."
    onSubmit=${() => withdraw(model, version).finally(onDone)} onClose=${onClose} />
`;

export function Pause({ model, ofModel, onDone, onClose }) {
  async function onSubmit(form) {
    const body = { model, mode: form.get("mode") };
    await call("POST", "generation/pause", { body }).finally(onDone);
    showToast("Generation is paused.");
  }
  return html`
    <${Dialog} title="Pause generation${ofModel}?" verb="Pause" isDanger onSubmit=${onSubmit}
      onClose=${onClose}>
      <p>No tenant gets a token${ofModel} until you resume. New requests wait.</p>
      <${Field} label="Running requests" name="mode" options=${AT_PAUSE} />
    <//>
  `;
}

export function Resume({ model, ofModel, pending, onDone, onClose }) {
  async function onSubmit() {
    try {
      await call("POST", withQuery("generation/resume", { model }), { body: {} });
      showToast("Generation goes on.");
    } catch (error) {
      // The call also commits, and resumes even if that is refused.
      const generation = await readGeneration(model);
      if (generation.paused) throw error;
      const reason = error.text.match(/as before \((.*)\): /)?.[1] ?? error.text;
      const weights = `with the version “${generation.weight_version}”`;
      showFailure(`Generation goes on ${weights}. The update was dropped. ${explain(reason)}`);
    } finally {
      onDone();
    }
  }
  const text =
    pending?.status === "waiting"
      ? describePending(pending)
      : `Requests that wait go on${pending ? `, and ${nameOf(pending.version)} is committed, with what has been sent of it` : ""}.`;
  return html`
    <${Confirm} title="Resume generation${ofModel}?" text=${text} verb="Resume"
      isDanger=${Boolean(pending)} onSubmit=${onSubmit} onClose=${onClose} />
  `;
}
