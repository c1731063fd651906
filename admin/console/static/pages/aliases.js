// The card of aliases: names that stand for a model, and can be moved to another.
import { call, path } from "../api.js";
import { usePages } from "../hooks.js";
import { html, useEffect, useState } from "../preact.js";
import { Confirm, Dialog, Field, invalid, showToast, useDialog } from "../ui/forms.js";
import { Card, When } from "../ui/layout.js";
import { ModelNameField } from "../ui/model-fields.js";
import { PagedTable, actions } from "../ui/table.js";

/** The call that makes an alias also moves one, and its traffic with it. */
async function checkFree(name) {
  for (let cursor = ""; cursor !== null;) {
    const page = await call("GET", `aliases?limit=1000&cursor=${cursor}`);
    const taken = page.data.find(({ alias }) => alias === name);
    if (taken)
      throw invalid("alias", `“${name}” already stands for “${taken.model}”. Move it instead.`);
    cursor = page.next_cursor;
  }
}

function AliasForm({ of: earlier, may, models, onDone, onClose }) {
  const [target, setTarget] = useState("");
  async function onSubmit(form) {
    const alias = earlier?.alias ?? form.get("alias").trim();
    if (!earlier) await checkFree(alias);
    const { model } = await call("PUT", path`aliases/${alias}`, { body: { model: target.trim() } });
    showToast(`“${alias}” stands for “${model}”.`);
    onDone();
  }
  const first = earlier
    ? html`<p>It stands for “${earlier.model}”. New requests go to the other at once, and those that run finish where they are.</p>`
    : html`<${Field} label="Alias" name="alias" required placeholder="gpt-4o" />`;
  return html`
    <${Dialog} title=${earlier ? `Move the alias “${earlier.alias}”` : "New alias"}
      verb=${earlier ? "Move" : "Create alias"} onSubmit=${onSubmit} onClose=${onClose}>
      ${first}
      <${ModelNameField} label="Model or adapter" name="model" required value=${target} onValue=${setTarget}
        offers=${({ name, isAlias }) => !isAlias && name !== earlier?.model} ...${{ may, models }} />
    <//>
  `;
}

export function Aliases({ may, models }) {
  const pages = usePages("aliases", {}, 5);
  const [dialog, open] = useDialog({ may, models });
  // A change of a model may change its aliases too.
  useEffect(pages.reload, [JSON.stringify(models.here.map(({ aliases }) => aliases))]);
  const onDone = () => [pages, models].forEach((answer) => answer.reload());
  const edit = (earlier) => open(AliasForm, { of: earlier, onDone });
  const remove = ({ alias, model }) =>
    open(Confirm, {
      title: `Delete the alias “${alias}”?`,
      text: `New requests that give this name fail. “${model}” stays.`,
      verb: "Delete",
      async onSubmit() {
        await call("DELETE", path`aliases/${alias}`).finally(onDone);
        showToast(`“${alias}” is deleted.`);
      },
    });
  const columns = [
    ["Alias", (one) => html`<strong>${one.alias}</strong>`, "text"],
    ["Stands for", (one) => one.model, "text"],
    ["Since", (one) => html`<${When} time=${one.updated_at} />`],
    actions(
      (one) => html`
        <button aria-label="Move ${one.alias}" onClick=${edit(one)}>Move</button>
        <button class="danger" aria-label="Delete ${one.alias}"
          onClick=${remove(one)}>Delete</button>
      `,
    ),
  ];
  return html`
    <${Card} title="Aliases" actions=${html`<button onClick=${edit()}>New alias</button>`}>
      <${PagedTable} label="Aliases" pages=${pages} columns=${columns}
        empty="No aliases yet. An alias lets you change the model behind a name, with no failed request." />
    <//>
    ${dialog}
  `;
}
