// A column is [heading, the cell of a row, its kind]. Kinds: "text" wraps, "number" aligns.
import { html } from "../preact.js";
import { Loaded } from "./layout.js";

export const actions = (cell) => [
  html`<span class="unseen">Actions</span>`,
  (row) => html`<div class="row end">${cell(row)}</div>`,
];

export function Table({ label, rows, columns, empty }) {
  if (!rows.length) return html`<p class="empty">${empty}</p>`;
  const shown = columns.filter(Boolean);
  // The key keeps the focus on its row when others come and go.
  const line = (row, index) => html`
    <tr key=${row.id ?? row.name ?? index}>
      ${shown.map(
        ([name, cell, kind]) => html`<td class=${kind}
        data-label=${name.length && name}><div>${cell(row)}</div></td>`,
      )}
    </tr>
  `;
  return html`
    <div class="scroll" role="region" aria-label=${label} tabindex="0">
      <table>
        <thead>
          <tr>${shown.map(
            ([name, , kind]) => html`<th scope="col"
            class=${kind}>${name}</th>`,
          )}</tr>
        </thead>
        <tbody>${rows.map(line)}</tbody>
      </table>
    </div>
  `;
}

export const PagedTable = ({ pages, ...table }) => html`
  <${Loaded} answer=${pages}>${({ data }) => html`<${Table} rows=${data} ...${table} />`}<//>
  ${
    (pages.back || pages.data?.next_cursor) &&
    html`
    <nav class="row end" aria-label="Pages of ${table.label}">
      <small>Page ${pages.number}</small>
      <button class="slim" disabled=${!pages.back} onClick=${pages.back}>Previous</button>
      <button class="slim" disabled=${!pages.data?.next_cursor}
        onClick=${pages.forward}>Next</button>
    </nav>
  `
  }
`;
