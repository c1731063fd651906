// The first-run guide, from a new appliance to its first reply.
import { call } from "../api.js";
import { counted } from "../format.js";
import { useAction, useQuery } from "../hooks.js";
import { html, useEffect, useState } from "../preact.js";
import { Field } from "../ui/forms.js";
import { Card, Notice } from "../ui/layout.js";
import { Snippets } from "../ui/snippets.js";

export function FirstRun({ status }) {
  const [key, setKey] = useState();
  const [phase, setPhase] = useState("unknown"); // Then "shown", or "over".
  const total = useQuery(phase !== "over" && "usage?group_by=none", { every: 2 }).data?.data[0];
  const action = useAction();
  useEffect(() => {
    if (total && phase === "unknown") setPhase(total.requests ? "over" : "shown");
  }, [total]);
  if (phase !== "shown") return null;

  function create(event) {
    event.preventDefault();
    const body = { name: new FormData(event.target).get("name").trim() };
    action.run(async () => setKey(await call("POST", "keys", { body })));
  }
  const form = html`
    <form class="row fields" onSubmit=${create}>
      <${Field} label="The application's name" name="name" defaultValue="my-app" required />
      <button class="primary">Create key</button>
    </form>
    <${Notice}>${action.error?.message}<//>
  `;
  const tokens = counted(total.prompt_tokens + total.completion_tokens, "token");
  const arrival = total.requests
    ? html`<span class="good">It has arrived, and used ${tokens}.</span> <a
      href="#usage">See usage</a>`
    : "Waiting for the first request…";
  const hide = html`<button class="slim" onClick=${() => setPhase("over")}>Hide</button>`;
  return html`
    <${Card} title="Get started" actions=${hide}>
      <ol class="steps">
        <li><div class="stack">
          <h3>Make a key</h3>
          ${
            key
              ? html`<p
            class="good">The key “${key.name}” is in the snippet. It is shown only now.</p>`
              : form
          }
        </div></li>
        <li><div class="stack">
          <h3>Send a request</h3>
          ${
            key
              ? html`<${Snippets} status=${status} secret=${key.secret} />`
              : html`<p class="quiet">A snippet with your key will be here.</p>`
          }
        </div></li>
        <li><div class="stack">
          <h3>See it arrive</h3>
          <p class="quiet" role="status">${arrival}</p>
        </div></li>
      </ol>
    <//>
  `;
}
