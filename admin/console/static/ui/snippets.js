// A secret, and example requests to copy.
import { html, useRef, useState } from "../preact.js";
import { showToast } from "./forms.js";

const ROUTES = {
  generation: "/v1/chat/completions",
  embedding: "/v1/embeddings",
  classification: "/v1/classify",
  reranking: "/v1/rerank",
};
const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

function Copyable({ text, label, children }) {
  const element = useRef();
  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(element.current);
      document.execCommand("copy");
    }
    showToast("Copied.");
  }
  return html`
    <div class="snippet">
      <div class="row apart">
        <div class="row">${children}</div>
        <button type="button" class="slim" aria-label="Copy ${label}" onClick=${copy}>Copy</button>
      </div>
      <pre ref=${element}>${text}</pre>
    </div>
  `;
}

export const Secret = ({ secret, noun = "key" }) =>
  html`<${Copyable} text=${secret} label="the ${noun}"><strong>The ${noun}</strong><//>`;

function examples({ public_url, data_port }, route, secret, model) {
  const url = public_url ?? `http://${location.hostname}:${data_port}`;
  const body = {
    "/v1/chat/completions": { model, messages: [{ role: "user", content: "Hello!" }] },
    "/v1/completions": { model, prompt: "Once upon a time", max_tokens: 32 },
    "/v1/embeddings": { model, input: "Hello!" },
    "/v1/classify": { model, input: "Hello!" },
    "/v1/rerank": { model, query: "Hello!", documents: ["Hi!", "Goodbye."] },
    "/generate": { input_ids: [1, 2, 3] },
  }[route];
  const method = /^\/v1\/(chat|comp|emb)/.test(route) && route.slice(4).replace("/", ".");
  const fields = Object.entries(body).map(([name, v]) => `    ${name}=${JSON.stringify(v)},\n`);
  const curl = `curl ${url}${route} \\
  -H 'Authorization: Bearer ${secret}' \\
  -H 'Content-Type: application/json' \\
  -d ${quoted(JSON.stringify(body))}`;
  const python = `from openai import OpenAI

client = OpenAI(base_url="${url}/v1", api_key="${secret}")
reply = client.${method}.create(
${fields.join("")})
print(reply)`;
  return method ? { curl, Python: python } : { curl };
}

/** `status` has the data port's address. `base` describes the model, where that is known. */
export function Snippets({ status, secret, model = "default", base }) {
  const [chosen, choose] = useState("curl");
  const route = (!base?.is_default && ROUTES[base?.kind]) || status.route;
  const all = examples(status, route, secret, model);
  const tab = (name) => html`
    <button type="button" class="slim" aria-pressed=${name === chosen}
      onClick=${() => choose(name)}>
      ${name}
    </button>
  `;
  return html`<${Copyable} text=${all[chosen]}
    label="the snippet">${Object.keys(all).map(tab)}<//>`;
}
