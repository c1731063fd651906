// The dialog that imports an adapter, or a new version of one, from files or from the Hub.
import { call, path, upload } from "../api.js";
import { bytes, percent } from "../format.js";
import { html, useState } from "../preact.js";
import { Dialog, Field, invalid, showFailure, showToast } from "../ui/forms.js";
import { ModelSelect } from "../ui/model-fields.js";
import { AdapterFiles, checkReadable } from "./adapter-files.js";

const PROXY_LIMIT = "A proxy refuses uploads of this size: raise its limit, or give a source.";

/** Aborts only while bytes are left: after the last, the import begins, and must be cancelled. */
function send(method, route, form, signal, onShare) {
  const transfer = new AbortController();
  let isSent = !form.has("files");
  signal.throwIfAborted();
  signal.addEventListener("abort", () => isSent || transfer.abort());
  function onProgress(share) {
    isSent ||= share === 1;
    if (form.has("files")) onShare(share);
  }
  return upload(method, `${route}?wait=false`, form, { onProgress, signal: transfer.signal });
}

/** Returns whether there was still an import to cancel. */
const cancelImport = (name) =>
  call("POST", path`adapters/${name}/cancel`).then(
    () => true,
    (error) => (error.status === 409 ? false : Promise.reject(error)),
  );

/** The adapter once its import has ended, or null if `signal` has cancelled that in time. */
async function outcomeOf(name, signal, onBytes) {
  for (;;) {
    if (signal.aborted && (await cancelImport(name))) return null;
    const adapter = await call("GET", path`adapters/${name}`);
    if (adapter.status !== "loading") return adapter;
    onBytes(adapter.bytes_received);
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
}

export function AdapterForm({ of: earlier, models, onDone, onClose }) {
  const [files, setFiles] = useState([]);
  const [progress, setProgress] = useState();
  const showShare = (share) => setProgress({ share, text: `Uploading: ${percent(share)}` });
  const showBytes = (size) =>
    setProgress({
      text: files.length ? "Checking…" : `Fetching and checking: ${bytes(size ?? 0)}`,
    });

  async function add(name, sent, signal) {
    const [method, route] = earlier ? ["PUT", path`adapters/${name}`] : ["POST", "adapters"];
    try {
      await checkReadable(files);
      await send(method, route, sent, signal, showShare);
      return await outcomeOf(name, signal, showBytes);
    } catch (error) {
      if (error.name === "AbortError") return null;
      if (error.status !== 413) throw error;
      throw invalid("files", error.text.includes("--max-adapter-bytes") ? error.text : PROXY_LIMIT);
    } finally {
      setProgress(null);
      onDone();
    }
  }
  async function onSubmit(form, signal) {
    const [name, source] = [earlier?.name ?? form.get("name").trim(), form.get("source").trim()];
    if (!files.length && !source) throw invalid("files", "Give its files, or else a source.");
    if (files.length && source) throw invalid("source", "Leave this empty, or remove the files.");
    const sent = new FormData();
    Object.entries({ name, source }).forEach((field) => sent.append(...field));
    if (form.has("model")) sent.append("model", form.get("model"));
    files.forEach((file) => sent.append("files", file));
    const adapter = await add(name, sent, signal);
    if (!adapter) return showToast(`“${name}” ${earlier ? "is unchanged" : "was not added"}.`);
    if (adapter.error) throw invalid(source ? "source" : "files", adapter.error);
    const outcome = `The adapter “${name}” is ready, as version ${adapter.version}.`;
    if (signal.aborted) showFailure(`It was too late to cancel. ${outcome}`);
    else showToast(outcome);
  }
  const title = earlier ? `A new version of “${earlier.name}”` : "Add an adapter";
  return html`
    <${Dialog} title=${title} verb="Add" isCancellable onSubmit=${onSubmit} onClose=${onClose}>
      ${
        !earlier &&
        html`<${Field} label="Name" name="name" required
        hint="Requests give it as their model." />`
      }
      ${!earlier && html`<${ModelSelect} label="Base model" models=${models} />`}
      <${AdapterFiles} files=${files} onFiles=${setFiles} />
      <${Field} label="Source, instead of files" name="source" placeholder="org/adapter"
        hint="A Hub id, or a folder under an import root." />
      ${
        progress &&
        html`<div key=${!progress.share}>
        <progress aria-label="Progress" value=${progress.share} />
        <small role="status">${progress.text}</small>
      </div>`
      }
    <//>
  `;
}
