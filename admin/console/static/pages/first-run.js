// The first-run guide, from a new appliance to its first reply.
import { call, withQuery } from "../api.js";
import { counted } from "../format.js";
import { useAction, useQuery } from "../hooks.js";
import { useKeptState } from "../kept-state.js";
import { html, useEffect, useState } from "../preact.js";
import { Field, Form } from "../ui/forms.js";
import { Card } from "../ui/layout.js";
import { Snippets } from "../ui/snippets.js";

/** What applications have used: all but the signed-in key, which the Playground chats with. */
async function readUsage(me, signal) {
  async function total(key_id) {
    const route = withQuery("usage", { group_by: "none", key_id });
    const [row] = (await call("GET", route, { signal })).data;
    return { requests: row.requests, tokens: row.prompt_tokens + row.completion_tokens };
  }
  const all = await total();
  const own = await total(me.id); // Second, so that a chat in between counts as nobody else's.
  return { isUsed: all.requests > own.requests, tokens: all.tokens - own.tokens };
}

export function FirstRun({ me, status }) {
  const hiddenItem = `appliance-guide-hidden-${me.id}`;
  const [isHidden, setHidden] = useState(() => hiddenItem in localStorage);
  const [{ isBegun, key }, setGuide] = useKeptState(me, "guide", {});
  const read = (signal) => readUsage(me, signal);
  const usage = useQuery(!isHidden && isBegun !== false && "usage", { every: 2, read }).data;
  const action = useAction();
  useEffect(() => {
    if (usage && isBegun === undefined) setGuide({ isBegun: !usage.isUsed });
  }, [usage]);
  if (isHidden || !isBegun) return null;

  const create = (form) =>
    action.run(async () => {
      const body = { name: form.get("name").trim() };
      const { name, secret } = await call("POST", "keys", { body });
      setGuide({ isBegun, key: { name, secret } });
    });
  function hide() {
    localStorage.setItem(hiddenItem, "true");
    setHidden(true);
    setGuide({});
    document.querySelector("h1").focus();
  }
  const form = html`
    <${Form} class="row fields" error=${action.error} onSubmit=${create}>
      <${Field} label="The application's name" name="name" defaultValue="my-app" required />
      <button class="primary">Create key</button>
    <//>
  `;
  const arrival = usage?.isUsed
    ? html`<span class="good">It has arrived, and used ${counted(usage.tokens, "token")}.</span> <a
      href="#usage">See usage</a>`
    : "Waiting for the first request…";
  return html`
    <${Card} title="Get started" actions=${html`<button class="slim" onClick=${hide}>Hide</button>`}>
      <ol class="steps">
        <li><div class="stack">
          <h3>Make a key</h3>
          ${
            key
              ? html`<p class="good">The key “${key.name}” is in the snippet, until you hide this guide, sign out or close the tab.</p>`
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
