// Signing in with a key or through the company's provider, switching teams, and signing out.
import { call, session } from "./api.js";
import { useAction } from "./hooks.js";
import { html, useLayoutEffect } from "./preact.js";
import { Dialog, Field, Form, invalid, showFailure } from "./ui/forms.js";
import { Notice } from "./ui/layout.js";

const ERRORS = new Map([
  ["provider_unreachable", "The sign-in provider is not answering. Try again, or use a key."],
  ["invalid_response", "The sign-in provider's answer was not valid. Try again, or tell an admin."],
  ["expired", "The sign-in took too long, or began in another browser. Try again."],
  ["no_group", "None of your groups belongs to a team here. Ask an admin to add one."],
  ["denied", "The sign-in provider did not let you in."],
]);

/** Why the provider's sign-in has failed, if the address says so. It then no longer does. */
export function takeSignInError() {
  const [, code] = location.hash.match(/^#sign-in-error=(.*)/) ?? [];
  if (code === undefined) return undefined;
  history.replaceState(null, "", location.pathname);
  return ERRORS.get(code) ?? "The sign-in failed. Try again.";
}

export function SignIn({ provider, reason, onKey }) {
  const action = useAction();
  useLayoutEffect(() => document.querySelector("main :is(a, input)").focus(), []);
  async function submit(form) {
    const key = form.get("key").trim();
    if (!key) throw invalid("key", "Paste a key.");
    await call("GET", "me", { key }).catch((error) => {
      throw error.status === 401 ? invalid("key", error.text.split(": ")[0]) : error;
    });
    onKey(key);
  }
  const hint = html`The admin key is in <code>admin.key</code> in the data folder, unless you gave one.`;
  return html`
    <${Form} class="card stack" error=${action.error}
      onSubmit=${(form) => action.run(() => submit(form))}
      footer=${html`<button class=${provider?.enabled ? "" : "primary"}>Sign in</button>`}>
      <h1>Sign in</h1>
      <${Notice}>${!action.error && reason}<//>
      ${
        provider?.enabled &&
        html`<a class="button primary" href="auth/login">Sign in with your company account</a>
          <p class="quiet divider">or with a key</p>`
      }
      <${Field} label="API key" name="key" type="password" required hint=${hint} />
    <//>
  `;
}

export function signOut() {
  if (session.key()) return session.end();
  async function end() {
    await call("DELETE", "session", { key: null });
    session.end();
  }
  session.renew(end).catch((error) => {
    if (session.isOpen()) showFailure(`You are still signed in: ${error.message}`);
  });
}

/** The teams that a person can act in. An admin stays one in each, and can also be in none. */
export function teamsOf({ memberships, scopes }) {
  if (!memberships) return new Map();
  if (!scopes.includes("admin"))
    return new Map(memberships.map(({ tenant, role }) => [tenant, `${tenant} (${role})`]));
  return new Map([["", "No team"], ...memberships.map(({ tenant }) => [tenant, tenant])]);
}

export function SwitchTeam({ me, onClose }) {
  async function change(tenant) {
    await call("POST", "session", { body: { tenant }, key: null });
    location.reload();
    await new Promise(() => {}); // The old team's page makes no more calls.
  }
  return html`
    <${Dialog} title="Switch team" verb="Switch" onClose=${onClose}
      onSubmit=${(form) => session.renew(() => change(form.get("tenant") || null))}>
      <${Field} label="Team" name="tenant" options=${teamsOf(me)} defaultValue=${me.tenant} />
    <//>
  `;
}
