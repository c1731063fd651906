// Signs in, and shows the page that the address names.
import { call, session } from "./api.js";
import { useAction, useQuery, useHistory } from "./hooks.js";
import { useModels } from "./models.js";
import { Adapters } from "./pages/adapters.js";
import { Audit } from "./pages/audit.js";
import { Batches } from "./pages/batches.js";
import { Keys } from "./pages/keys.js";
import { Models } from "./pages/models.js";
import { Overview } from "./pages/overview.js";
import { Playground } from "./pages/playground.js";
import { Profiles } from "./pages/profiles.js";
import { Requests } from "./pages/requests.js";
import { Usage } from "./pages/usage.js";
import { Weights } from "./pages/weights.js";
import { html, render, useEffect, useRef, useState } from "./preact.js";
import { Field, Toast } from "./ui/forms.js";
import { Loaded, Notice } from "./ui/layout.js";

const PAGES = {
  overview: ["Overview", Overview, "metrics"],
  models: ["Models", Models, "metrics"],
  keys: ["Keys", Keys, "admin"],
  usage: ["Usage", Usage, "metrics"],
  adapters: ["Adapters", Adapters, "adapters"],
  weights: ["Weights", Weights, "weights"],
  profiles: ["Profiles and cache", Profiles, "weights"],
  requests: ["Requests", Requests, "metrics"],
  batches: ["Batches", Batches, "metrics"],
  audit: ["Audit", Audit, "admin"],
  playground: ["Playground", Playground, "inference"],
};
const SAMPLES = 150; // Of the status: five minutes.
const THEME = "appliance-theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const brand = html`<div class="brand"><img src="console/icon.svg" width="24"
  alt="" />Appliance</div>`;

function applyTheme() {
  const theme = localStorage.getItem(THEME) ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  dispatchEvent(new Event("theme"));
}

function switchTheme() {
  localStorage.setItem(THEME, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
}

function SignIn({ reason, onKey }) {
  const action = useAction();
  function submit(event) {
    event.preventDefault();
    const key = new FormData(event.target).get("key").trim();
    action.run(() => call("GET", "me", { key }).then(() => onKey(key)));
  }
  const hint = html`The admin key is in <code>admin.key</code> in the data folder, unless you gave one.`;
  return html`
    <main class="alone">
      ${brand}
      <form class="card stack" onSubmit=${submit}>
        <h1>Sign in</h1>
        <${Field} label="API key" name="key" type="password" required autofocus hint=${hint} />
        <${Notice}>${action.error?.message ?? reason}<//>
        <button class="primary">Sign in</button>
      </form>
    </main>
  `;
}

function Frame({ me }) {
  const may = (scope) => me.scopes.includes(scope) || me.scopes.includes("admin");
  const pages = Object.entries(PAGES).filter(([, [, , scope]]) => may(scope));
  const [hash, setHash] = useState(location.hash);
  const [name, [title, Page]] = pages.find(([name]) => hash === `#${name}`) ?? pages[0];
  const answer = useQuery(may("metrics") ? "status" : "me", { every: 2 });
  const status = { ...answer, history: useHistory(answer.data, SAMPLES) };
  const models = useModels(may, SAMPLES);
  const main = useRef();
  const enter = () => main.current.querySelector("h1").focus();
  useEffect(() => {
    const follow = () => setHash(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  useEffect(() => {
    document.title = `${title} · Appliance`;
    if (hash) enter();
  }, [name]);
  const link = ([to, [text]]) =>
    html`<a href="#${to}" aria-current=${to === name ? "page" : null}>${text}</a>`;
  const isReadOnly = me.scopes.every((scope) => scope === "metrics");
  return html`
    <div class="frame">
      <header class="side">
        <button class="skip" onClick=${enter}>Skip to the page</button>
        <div>
          ${brand}
          <nav aria-label="Console">${pages.map(link)}</nav>
          <div class="account">
            <small>Signed in${isReadOnly && ", read-only,"} as<br /><strong>${me.name}</strong></small>
            <div class="row">
              <button class="slim" onClick=${switchTheme}>Theme</button>
              <button class="slim" onClick=${() => session.end()}>Sign out</button>
            </div>
          </div>
        </div>
      </header>
      <main ref=${main}>
        <${Notice}>
          ${
            status.error?.status === 0 &&
            "The appliance is unreachable. What you see may be out of date. Trying again…"
          }
        <//>
        <${Page} key=${name} me=${me} may=${may} models=${models}
          status=${may("metrics") ? status : {}} />
      </main>
    </div>
  `;
}

function SignedIn() {
  const me = useQuery("me");
  if (me.data) return html`<${Frame} me=${me.data} />`;
  return html`<main class="alone">${brand}<${Loaded} answer=${me} /></main>`;
}

function Console() {
  const [{ key, reason }, setState] = useState({ key: session.key() });
  useEffect(
    () => session.addEventListener("signed-out", (e) => setState({ reason: e.detail })),
    [],
  );
  function onKey(key) {
    session.keep(key);
    setState({ key });
  }
  return html`${key ? html`<${SignedIn} />` : html`<${SignIn} ...${{ reason, onKey }} />`}<${Toast} />`;
}

applyTheme();
prefersDark.addEventListener("change", applyTheme);
render(html`<${Console} />`, document.getElementById("console"));
