// The dialog that imports an adapter, or a new version of one, from files or from the Hub.
import { call, path, upload } from "../api.js";
import { bytes, percent } from "../format.js";
import { html, useState } from "../preact.js";
import { Dialog, Field, showToast } from "../ui/forms.js";
import { ModelSelect } from "../ui/model-fields.js";

function Drop({ files, onFiles }) {
  const [isOver, setOver] = useState(false);
  function over(event, isOver) {
    event.preventDefault();
    setOver(isOver);
    if (event.type === "drop") onFiles([...event.dataTransfer.files]);
  }
  return html`
    <label class="drop ${isOver && "over"}" onDragOver=${(event) => over(event, true)}
      onDragLeave=${(event) => over(event, false)} onDrop=${(event) => over(event, false)}>
      <strong>Drop files here, or choose them</strong>
      <input class="unseen" type="file" multiple
        onChange=${(event) => onFiles([...event.target.files])} />
      ${files.map(
        (file) => html`<span>${file.name} <span
        class="quiet">${bytes(file.size)}</span></span>`,
      )}
      ${!files.length && html`<small>PEFT's config and weights, or a zip of them</small>`}
    </label>
  `;
}

async function waitUntilReady(name, onBytes) {
  for (;;) {
    const adapter = await call("GET", path`adapters/${name}`);
    if (adapter.status === "failed") throw new Error(adapter.error);
    if (adapter.status !== "loading") return adapter;
    onBytes(adapter.bytes_received);
    await new Promise((resolve) => setTimeout(resolve, 300));
  }
}

export function AdapterForm({ of: earlier, models, onDone, onClose }) {
  const [files, setFiles] = useState([]);
  const [progress, setProgress] = useState();
  async function onSubmit(form) {
    const [name, source] = [earlier?.name ?? form.get("name").trim(), form.get("source").trim()];
    if (!files.length === !source) throw new Error("Give either files or a Hub id.");
    const [method, route] = earlier ? ["PUT", path`adapters/${name}`] : ["POST", "adapters"];
    const sent = new FormData();
    Object.entries({ name, source }).forEach((field) => sent.append(...field));
    if (form.has("model")) sent.append("model", form.get("model"));
    files.forEach((file) => sent.append("files", file));
    try {
      await upload(method, `${route}?wait=false`, sent, {
        onProgress(share) {
          if (files.length) setProgress({ share, text: `Uploading: ${percent(share)}` });
        },
      });
      const { version } = await waitUntilReady(name, (size) =>
        setProgress({
          text: files.length ? "Checking…" : `Fetching and checking: ${bytes(size ?? 0)}`,
        }),
      );
      showToast(`The adapter “${name}” is ready, as version ${version}.`);
    } finally {
      setProgress(null);
      onDone();
    }
  }
  const title = earlier ? `A new version of “${earlier.name}”` : "Add an adapter";
  return html`
    <${Dialog} title=${title} verb="Add" onSubmit=${onSubmit} onClose=${onClose}>
      ${
        !earlier &&
        html`<${Field} label="Name" name="name" required
        hint="Requests give it as their model." />`
      }
      ${!earlier && html`<${ModelSelect} label="Base model" models=${models} />`}
      <${Drop} files=${files} onFiles=${setFiles} />
      <${Field} label="Or a Hub id, or a folder under an import root" name="source"
        placeholder="org/adapter" />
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
