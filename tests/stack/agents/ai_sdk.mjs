// Follows the guide's lines. The arguments are the name of one of its models, and the notes.
import { readFileSync, writeFileSync } from "node:fs";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [name, ...notes] = process.argv.slice(2);
const read_file = tool({
  description: "Reads a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => readFileSync(path, "utf8"),
});
const options = { model: { responses, messages, chat }[name], tools: { read_file } };
const history = [];
for (const [turn, note] of notes.entries()) {
  writeFileSync("note.txt", note);
  history.push({ role: "user", content: "Read the note." });
  const run = turn % 2 ? streamText : generateText;
  const result = await run({ ...options, messages: history, stopWhen: stepCountIs(2) });
  console.log(await result.text);
  history.push(...(await result.responseMessages));
}
