// A person's name, which is often an email address, and then wraps before its @.
import { html } from "../preact.js";

export const personName = (name) =>
  name.split(/(?=@)/).map((part, index) => html`${index > 0 && html`<wbr />`}${part}`);
