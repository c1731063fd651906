// The dialogs that rotate a key, and that show its new secret.
import { call } from "../api.js";
import { useQuery } from "../hooks.js";
import { html } from "../preact.js";
import { Dialog, Field } from "../ui/forms.js";
import { Loaded, Notice } from "../ui/layout.js";
import { Secret, Snippets } from "../ui/snippets.js";

const GRACES = { 0: "At once", 3600: "In an hour", 86400: "In a day", 604800: "In a week" };

export const isPast = (time) => Boolean(time) && new Date(time) <= Date.now();

/** The key itself asks which models it may use, so that its snippet names one of those. */
function KeySnippets({ of: { secret, models: allowed } }) {
  const read = (signal) => call("GET", "me/limits", { signal, key: secret });
  function snippets(own) {
    const base = own.models.find(({ name }) => name === allowed?.[0]) ?? own.models[0];
    return html`
      <${Notice} tone="warn">
        ${
          !base &&
          `This key can use no model yet. It needs one that is served, that it and its team allow,
          and that has prices if the team has a spend limit.`
        }
      <//>
      <${Snippets} status=${own} secret=${secret} model=${base?.name ?? allowed?.[0]} base=${base} />
    `;
  }
  return html`<${Loaded} answer=${useQuery("me/limits", { read })}>${snippets}<//>`;
}

export const Reveal = ({ of: key, ...dialog }) => html`
  <${Dialog} title="The key “${key.name}”" ...${dialog}>
    <p>Copy it now. Only its hash is stored, so it cannot be shown again.</p>
    <${Secret} secret=${key.secret} />
    ${
      key.scopes.some((scope) => ["inference", "admin"].includes(scope)) &&
      html`<${KeySnippets} of=${key} />`
    }
  <//>
`;

export function Rotate({ of: key, ...dialog }) {
  if (isPast(key.expires_at) || isPast(key.lapses_at)) {
    const cure = isPast(key.expires_at) ? "Edit it to expire later" : "Its owner must sign in";
    return html`
      <${Dialog} title="The key “${key.name}” has expired" onClose=${dialog.onClose}>
        <p>A new secret would not work either. ${cure} first.</p>
      <//>
    `;
  }
  return html`
    <${Dialog} title="Rotate the key “${key.name}”?" verb="Rotate" isDanger ...${dialog}>
      <p>It gets a new secret, and keeps its limits and its usage.</p>
      <${Field} label="The old secret stops working" name="grace" options=${GRACES}
        defaultValue="3600" />
    <//>
  `;
}
