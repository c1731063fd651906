// Signs in, and shows the page that the address names.
import { call, readProvider, session } from "./api.js";
import { useQuery, useHistory } from "./hooks.js";
import { useModels } from "./models.js";
import { useOwnModels } from "./own-models.js";
import { Adapters } from "./pages/adapters.js";
import { Audit } from "./pages/audit.js";
import { Batches } from "./pages/batches.js";
import { Keys } from "./pages/keys.js";
import { Models } from "./pages/models.js";
import { Overview } from "./pages/overview.js";
import { OwnLimits } from "./pages/own-limits.js";
import { Playground } from "./pages/playground.js";
import { Profiles } from "./pages/profiles.js";
import { Requests } from "./pages/requests.js";
import { Statement } from "./pages/statement.js";
import { Teams } from "./pages/teams.js";
import { Usage } from "./pages/usage.js";
import { Weights } from "./pages/weights.js";
import { html, render, useEffect, useRef, useState } from "./preact.js";
import { SignIn, SwitchTeam, signOut, takeSignInError, teamsOf } from "./sign-in.js";
import { BudgetAlerts } from "./ui/budget-alerts.js";
import { Toast, useDialog } from "./ui/forms.js";
import { Loaded, Notice } from "./ui/layout.js";
import { personName } from "./ui/person-name.js";

// A title, a component, and the scopes of which the caller needs one, if any.
const PAGES = {
  overview: ["Overview", Overview, "metrics"],
  models: ["Models", Models, "metrics"],
  teams: ["Teams", Teams, "tenant"],
  keys: ["Keys", Keys, "tenant", "member"],
  usage: ["Usage", Usage, "metrics", "tenant"],
  statement: ["Statement", Statement, "metrics", "tenant"],
  adapters: ["Adapters", Adapters, "adapters"],
  weights: ["Weights", Weights, "weights"],
  profiles: ["Profiles and cache", Profiles, "weights"],
  requests: ["Requests", Requests, "metrics"],
  batches: ["Batches", Batches, "metrics"],
  audit: ["Audit", Audit, "tenant"],
  playground: ["Playground", Playground, "inference"],
  limits: ["My limits", OwnLimits],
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

function Account({ me, open }) {
  const isReadOnly = me.scopes.every((scope) => scope === "metrics");
  const teams = teamsOf(me);
  return html`
    <div class="account ${me.person ? "person" : ""}">
      <small>
        Signed in${isReadOnly && ", read-only,"} as<br /><strong>${personName(me.person?.name ?? me.name)}</strong>
        ${teams.has(me.tenant) && html`<br />${teams.get(me.tenant)}`}
      </small>
      <div class="row">
        ${teams.size > 1 && html`<button class="slim" onClick=${open(SwitchTeam, { me })}>Switch team</button>`}
        <button class="slim" onClick=${switchTheme}>Theme</button>
        <button class="slim" onClick=${signOut}>Sign out</button>
      </div>
    </div>
  `;
}

/** The address is `#page`, or `#page?tenant=NAME` for a page about one tenant. */
function useAddress() {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    const follow = () => setHash(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  const [page, query] = hash.slice(1).split("?");
  return { page, tenant: new URLSearchParams(query).get("tenant") };
}

/** `open` opens a dialog that outlasts the page, as one with a secret must. */
function Frame({ me, isUnreachable, open }) {
  const may = (scope) => me.scopes.includes(scope) || me.scopes.includes("admin");
  const isAllowed = ([, [, , ...scopes]]) => !scopes.length || scopes.some(may);
  const pages = Object.entries(PAGES).filter(isAllowed);
  const address = useAddress();
  const [name, [title, Page]] = pages.find(([name]) => name === address.page) ?? pages[0];
  const answer = useQuery(may("metrics") && "status", { every: 2 });
  const status = { ...answer, history: useHistory(answer.data, SAMPLES) };
  const mayListModels = ["metrics", "adapters", "weights"].some(may);
  const [listed, own] = [useModels(may, SAMPLES), useOwnModels(!mayListModels)];
  const main = useRef();
  const enter = () => main.current.querySelector("h1").focus();
  useEffect(() => {
    document.title = `${title} · Appliance`;
    if (address.page && !document.querySelector("dialog")) enter();
  }, [name, address.tenant]);
  // The form that asked for it closes first, so that the focus can return to the form's button.
  const showSecret = (Kind, of) => setTimeout(open(Kind, { of }));
  const link = ([to, [text]]) =>
    html`<a href="#${to}" aria-current=${to === name ? "page" : null}>${text}</a>`;
  return html`
    <div class="frame">
      <header class="side">
        <button class="skip" onClick=${enter}>Skip to the page</button>
        <div>
          ${brand}
          <nav aria-label="Console">${pages.map(link)}</nav>
          <${Account} me=${me} open=${open} />
        </div>
      </header>
      <main ref=${main}>
        <${Notice}>
          ${
            (isUnreachable || status.error?.status === 0) &&
            "The appliance is unreachable. What you see may be out of date. Trying again…"
          }
        <//>
        <${BudgetAlerts} me=${me} may=${may} />
        <${Page} key=${name} models=${mayListModels ? listed : own} tenant=${address.tenant}
          ...${{ me, may, status, showSecret }} />
      </main>
    </div>
  `;
}

/** Follows who the caller is, and builds the frame anew when what they may see has changed. */
function SignedIn() {
  async function read(signal) {
    const me = await call("GET", "me", { signal });
    session.csrfToken = me.csrf_token;
    return me;
  }
  const answer = useQuery("me", { every: 2, read });
  const [dialog, open] = useDialog();
  useEffect(() => {
    session.addEventListener("changed", answer.reload);
    return () => session.removeEventListener("changed", answer.reload);
  }, []);
  const me = answer.data;
  if (!me) return html`<main class="alone">${brand}<${Loaded} answer=${answer} /></main>`;
  return html`
    <${Frame} key=${[me.id, me.tenant, me.scopes].join()} me=${me} open=${open}
      isUnreachable=${answer.error?.status === 0} />
    ${dialog}
  `;
}

/** Asks a public route whether there is a session, since a refused call would be audited. */
function SignedOut({ reason, onOpen }) {
  const { data: provider, error } = useQuery("provider", { read: readProvider });
  const resumes = provider?.has_session && reason === undefined;
  useEffect(() => {
    document.title = "Sign in · Appliance";
    if (!resumes) return;
    session.hasCookie = true;
    onOpen();
  }, [resumes]);
  function onKey(key) {
    session.keep(key);
    onOpen();
  }
  const isKnown = (provider || error) && !resumes;
  return html`<main class="alone">
    ${brand}${isKnown && html`<${SignIn} ...${{ provider, reason, onKey }} />`}
  </main>`;
}

function Console() {
  const [{ isOpen, reason }, setState] = useState(() => ({
    isOpen: session.isOpen(),
    reason: takeSignInError(),
  }));
  useEffect(
    () => session.addEventListener("signed-out", (e) => setState({ reason: e.detail })),
    [],
  );
  const onOpen = () => setState({ isOpen: true });
  return html`${isOpen ? html`<${SignedIn} />` : html`<${SignedOut} ...${{ reason, onOpen }} />`}<${Toast} />`;
}

applyTheme();
prefersDark.addEventListener("change", applyTheme);
render(html`<${Console} />`, document.getElementById("console"));
