// The box that takes an adapter's files: dropped or chosen, one by one, as a zip or as a folder.
import { bytes } from "../format.js";
import { html, useRef, useState } from "../preact.js";
import { Fieldset, invalid } from "../ui/forms.js";

const CONFIG = "adapter_config.json";
const WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"];

const isZip = (file) => /\.zip$/i.test(file.name);
const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);
const depthOf = (path) => path.split("/").length;

/** A zip is a whole adapter, and so is mixed with nothing. Other files add to the earlier ones. */
function joined(earlier, added) {
  if (added.some(isZip)) return added;
  const stays = (file) => !isZip(file) && !added.some(({ name }) => name === file.name);
  return [...earlier.filter(stays), ...added];
}

/**
 * The two files of a folder's topmost adapter. A trainer's folder also has checkpoints and the
 * optimizer's state, which need no upload. `files` maps each path to its file.
 */
function adapterIn(files) {
  const configs = [...files.keys()].filter((path) => path.split("/").at(-1) === CONFIG);
  const [first, second] = configs.sort((a, b) => depthOf(a) - depthOf(b));
  if (!first) throw invalid("files", `That folder has no ${CONFIG}: give the one that PEFT saved.`);
  if (second && depthOf(second) === depthOf(first)) {
    const both = `“${folderOf(first)}” and “${folderOf(second)}”`;
    throw invalid("files", `There are adapters in both ${both}: give one.`);
  }
  const weights = WEIGHTS.map((name) => files.get(folderOf(first) + name)).find(Boolean);
  return [files.get(first), weights].filter(Boolean);
}

/** The path and the file of all that lies in dropped entries. */
async function* walk(entries) {
  for (const entry of entries) {
    if (entry.isFile) {
      yield [entry.fullPath.slice(1), await new Promise((...settle) => entry.file(...settle))];
      continue;
    }
    const reader = entry.createReader();
    const next = () => new Promise((...settle) => reader.readEntries(...settle));
    for (let part; (part = await next()).length;) yield* walk(part);
  }
}

/** An upload of a file that has changed since it was chosen would only fail as a lost connection. */
export async function checkReadable(files) {
  for (const file of files) {
    await file
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => {
        throw invalid("files", `“${file.name}” has changed or cannot be read: choose it again.`);
      });
  }
}

export function AdapterFiles({ files, onFiles }) {
  const [isOver, setOver] = useState(false);
  const [error, setError] = useState();
  const [fileInput, folderInput] = [useRef(), useRef()];

  async function take(read) {
    try {
      onFiles(await read());
      setError(null);
    } catch (error) {
      setError(error);
    }
  }
  function over(event, isOver) {
    event.preventDefault();
    setOver(isOver);
  }
  function drop(event) {
    over(event, false);
    const { items, files: dropped } = event.dataTransfer;
    const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
    if (!entries.some((entry) => entry.isDirectory)) take(() => joined(files, [...dropped]));
    else take(async () => adapterIn(new Map(await Array.fromAsync(walk(entries)))));
    event.target.dispatchEvent(new Event("input", { bubbles: true })); // As a choice does.
  }
  const choose = (read) => (event) => {
    const chosen = [...event.target.files];
    event.target.value = ""; // So that the same can be chosen again.
    if (chosen.length) take(() => read(chosen));
  };
  const inFolder = (chosen) => adapterIn(new Map(chosen.map((f) => [f.webkitRelativePath, f])));
  function remove(file) {
    onFiles(files.filter((other) => other !== file));
    fileInput.current.focus();
  }
  const line = (file) => html`
    <div class="row apart" key=${file.name}>
      <span>${file.name} <span class="quiet">${bytes(file.size)}</span></span>
      <button type="button" class="slim" aria-label="Remove ${file.name}"
        onClick=${() => remove(file)}>Remove</button>
    </div>
  `;
  return html`
    <${Fieldset} label="Files" name="files">
      <div class="drop ${isOver && "over"}" onDragOver=${(event) => over(event, true)}
        onDragLeave=${(event) => over(event, false)} onDrop=${drop}>
        <label>
          <strong>Drop files here, or choose them</strong>
          <input class="unseen" type="file" multiple ref=${fileInput}
            onChange=${choose((chosen) => joined(files, chosen))} />
          <small>PEFT's config and weights, their folder, or a zip of them</small>
        </label>
        <button type="button" class="slim"
          onClick=${() => folderInput.current.click()}>Choose a folder</button>
        <input hidden type="file" webkitdirectory ref=${folderInput} onChange=${choose(inFolder)} />
        ${files.map(line)}
      </div>
      ${error && html`<small class="bad" role="alert">${error.message}</small>`}
    <//>
  `;
}
