// npm's oidc-provider on loopback, with a plain login page. tests/support/oidc.py runs it, and
// sets its accounts and faults with a POST to /control.
import { createHmac, generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";

const [library, clientId, clientSecret] = process.argv.slice(2);
const { default: Provider } = await import(library);

const PAGE = `<!doctype html><html lang="en"><title>Provider</title><link rel="icon" href="data:,">
<form method="post"><label>Username <input name="login"></label>
<button>Continue</button> <button name="deny" value="1">Deny</button></form>`;
const state = { accounts: {}, faults: {}, outage: null };
const newKey = () => generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
const encode = (value) => Buffer.from(JSON.stringify(value)).toString("base64url");
const decode = (part) => JSON.parse(Buffer.from(part, "base64url"));
let key, provider, handle;

// The ID token with other claims (undefined for null), or another signature.
function alter(token, { claims = {}, signature }) {
  const [header, payload] = token.split(".", 2).map(decode);
  for (const [name, value] of Object.entries(claims)) payload[name] = value ?? undefined;
  if (["none", "HS256"].includes(signature)) header.alg = signature;
  const signed = `${encode(header)}.${encode(payload)}`;
  if (signature === "none") return `${signed}.`;
  const bytes =
    signature === "HS256"
      ? createHmac("sha256", clientSecret).update(signed).digest()
      : sign("sha256", Buffer.from(signed), signature === "unpublished" ? newKey() : key);
  return `${signed}.${bytes.toString("base64url")}`;
}

function startWithNewKey() {
  key = newKey();
  provider = new Provider(issuer, {
    clients: [{ client_id: clientId, client_secret: clientSecret, redirect_uris: [issuer] }],
    jwks: { keys: [{ ...key.export({ format: "jwk" }), kid: randomUUID() }] },
    cookies: { keys: [randomUUID()] },
    claims: { email: ["email"], profile: ["preferred_username"], groups: ["groups"] },
    features: { devInteractions: { enabled: false } },
    pkce: { required: () => true },
    ttl: { AccessToken: 600, Grant: 600, IdToken: 600, Interaction: 600, Session: 600 },
    findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...state.accounts[sub] }) }),
    renderError: (context, error) => (context.body = error),
  });
  // A test's server learns its port only when it starts.
  provider.Client.prototype.redirectUriAllowed = (uri) =>
    /^https?:\/\/(127\.0\.0\.1|localhost):\d+(\/[\w-]+)*\/auth\/callback$/.test(uri);
  provider.use(async (context, next) => {
    await next();
    const { body, path } = context;
    if (body?.id_token) body.id_token = alter(body.id_token, state.faults);
    if (path === "/me") Object.assign(body, state.faults.userinfo);
    if (path.startsWith("/.well-known/")) Object.assign(body, state.faults.discovery);
  });
  handle = provider.callback();
}

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    return response.writeHead(200, { "Content-Type": "text/html" }).end(PAGE);
  }
  const form = new URLSearchParams(await text(request));
  const accountId = form.get("login");
  if (form.get("deny") || !state.accounts[accountId]) {
    return provider.interactionFinished(request, response, { error: "access_denied" });
  }
  const grant = new provider.Grant({ accountId, clientId });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const server = createServer(async (request, response) => {
  if (request.url === "/control") {
    const { rotate, ...changes } = await json(request);
    Object.assign(state, changes);
    if (rotate) startWithNewKey();
    return response.end();
  }
  if (state.outage === "reset") return request.socket.destroy();
  if (state.outage === "hang") return;
  // It remembers no one, so that each sign-in shows the login page.
  request.headers.cookie = (request.headers.cookie ?? "").replace(/(^|; )_session[^;]*/g, "");
  if (!request.url.startsWith("/interaction/")) return handle(request, response);
  interact(request, response).catch((error) => response.writeHead(400).end(String(error)));
});
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
const issuer = `http://127.0.0.1:${server.address().port}`;
startWithNewKey();
console.log(`Listening at ${issuer}`);
process.stdin.resume().on("end", () => process.exit()); // It never outlives the tests.
