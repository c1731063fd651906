// The admin API. A pasted key travels in a header. A person's session is in a cookie, and each of
// their changes carries a token that no other site can read.
import { explain } from "./wording.js";

const KEY = "appliance-key";
const UNREACHABLE = "The appliance is not answering.";

/**
 * Who is signed in: a stored key, or else a person. It emits "signed-out" when that ends, and
 * "changed" when their scopes may no longer be those that the page knows.
 */
export const session = Object.assign(new EventTarget(), {
  hasCookie: false,
  csrfToken: null,
  renewal: null,
  key: () => sessionStorage.getItem(KEY),
  keep: (key) => sessionStorage.setItem(KEY, key),
  isOpen() {
    return Boolean(this.key()) || this.hasCookie;
  },
  recheck() {
    this.dispatchEvent(new Event("changed"));
  },
  /**
   * Runs `work`, which replaces or ends the credential, and holds other calls until it is done, so
   * that none is refused for the old one. The calls of `work` itself must pass a `key`, or null.
   */
  renew(work) {
    const done = work();
    this.renewal = done.catch(() => {});
    return done;
  },
  end(reason = "") {
    sessionStorage.removeItem(KEY);
    Object.assign(this, { hasCookie: false, csrfToken: null });
    this.dispatchEvent(new CustomEvent("signed-out", { detail: reason }));
  },
});

export class ApiError extends Error {
  /** `text` is in the API's words. A `status` of 0 means that no answer came. */
  constructor(text, status, param = null) {
    super(explain(text, param));
    this.text = text;
    this.status = status;
    this.param = param; // The field at fault.
  }
}

/** Each value becomes one segment of the path: path`keys/${id}/rotate`. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function withQuery(route, query) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${route}?${new URLSearchParams(given)}` : route;
}

function refusal(status, text, key) {
  let error;
  try {
    error = JSON.parse(text).error;
  } catch {
    // A proxy's page, most likely.
  }
  if (status === 401 && key === session.key() && session.isOpen())
    session.end(key ? "That key no longer works." : "Your session has ended. Sign in again.");
  if (status === 403) session.recheck();
  return new ApiError(error?.message ?? `The appliance answered ${status}.`, status, error?.param);
}

function credentials(method, key) {
  if (key) return { Authorization: `Bearer ${key}` };
  return method === "GET" ? {} : { "X-CSRF-Token": session.csrfToken };
}

function send(method, route, { body, signal }, key) {
  if (/[^!-~]/.test(key)) throw new ApiError("A key has no spaces or special characters.", 401);
  const headers = { ...credentials(method, key), "Content-Type": "application/json" };
  const options = { method, headers, signal, body: body && JSON.stringify(body) };
  return fetch(`admin/v1/${route}`, options).catch((error) => {
    throw error.name === "AbortError" ? error : new ApiError(UNREACHABLE, 0);
  });
}

/** Without a `key` in the options, the call is made as whoever is signed in. */
async function open(method, route, options = {}) {
  const isOfSession = options.key === undefined;
  if (isOfSession) {
    await session.renewal;
    if (!session.isOpen()) throw new ApiError("You have signed out.", 401);
  }
  const [key, renewal] = [isOfSession ? session.key() : options.key, session.renewal];
  const response = await send(method, route, options, key);
  const wasOvertaken = isOfSession && response.status === 401 && renewal !== session.renewal;
  if (wasOvertaken) return open(method, route, options);
  if (!response.ok) throw refusal(response.status, await response.text(), key);
  return response;
}

export async function call(method, route, options) {
  const response = await open(method, route, options);
  return response.status === 204 ? null : response.json();
}

/** Whether people can sign in through a provider, and whether this browser has. It is public. */
export const readProvider = (signal) => call("GET", "../../auth/provider", { signal, key: null });

export async function download(route, name) {
  const href = URL.createObjectURL(await (await open("GET", route)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Uploads a form with XMLHttpRequest, since `fetch` reports no upload progress. After an abort, the
 * appliance may still have had all of it.
 */
export function upload(method, route, form, { onProgress, signal }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const [request, key] = [new XMLHttpRequest(), session.key()];
    request.open(method, `admin/v1/${route}`);
    for (const header of Object.entries(credentials(method, key)))
      request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new ApiError(UNREACHABLE, 0));
    request.onabort = () => reject(signal?.reason ?? new ApiError(UNREACHABLE, 0));
    signal?.addEventListener("abort", () => request.abort());
    request.onload = () =>
      request.status < 300 ? resolve() : reject(refusal(request.status, request.response, key));
    request.send(form);
  });
}

/** The events of a stream. */
export async function* stream(route, options) {
  const response = await open("POST", route, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new ApiError(event.error.message, 500, event.error.param);
      yield event;
    }
  }
  throw new ApiError("The reply broke off.", 0);
}
