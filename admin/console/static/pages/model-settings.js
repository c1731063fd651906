// A model's settings as text: `name: value` on each line. The server checks names and values.
import { lines } from "../format.js";
import { invalid } from "../ui/forms.js";

const SETTING = /^([\w-]+)\s*[:=\s]\s*([^:=\s].*)$/;

/** A value is JSON, or else a string. */
function parseValue(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

export function formatSettings(settings) {
  const isPlain = (value) => /^[\w./-]+$/.test(value) && parseValue(value) === value;
  const line = ([name, value]) => `${name}: ${isPlain(value) ? value : JSON.stringify(value)}`;
  return Object.entries(settings).map(line).join("\n");
}

export function parseSettings(text) {
  const settings = new Map();
  for (const line of lines(text)) {
    const [, given, value] = line.match(SETTING) ?? [];
    if (!given) throw invalid("settings", `Write “${line}” as name: value, one on a line.`);
    const name = given.replace(/^-+/, "").replaceAll("-", "_");
    if (settings.has(name)) throw invalid("settings", `The setting ${name} comes twice.`);
    settings.set(name, parseValue(value));
  }
  return Object.fromEntries(settings);
}
