// A model's prices for a million tokens. They stay text, so that no digit is rounded.
import { html } from "../preact.js";
import { Field, Fieldset } from "../ui/forms.js";

const PRICES = { input: "Input", cached_input: "Cached input", output: "Output" };

/** The form's prices as the API shows them, or null if it has none. */
export function readPrices(form) {
  const [input, cached, output] = Object.keys(PRICES).map(
    (name) => form.get(`prices.${name}`).trim() || undefined,
  );
  return input || cached || output ? { input, cached_input: cached ?? null, output } : null;
}

export function PriceFields({ of: prices, currency }) {
  const field = ([name, label]) => html`
    <${Field} name="prices.${name}" label=${label} inputmode="decimal" defaultValue=${prices?.[name]}
      placeholder=${name === "cached_input" ? "As input" : "None"} />
  `;
  return html`
    <${Fieldset} label="Prices, in ${currency} for a million tokens">
      <div class="pairs narrow">${Object.entries(PRICES).map(field)}</div>
    <//>
  `;
}

export function pricesColumn(currency) {
  const line = (price, text) => price != null && html`<small>${price} ${text}</small>`;
  const cell = ({ prices }) =>
    prices
      ? [line(prices.input, "in"), line(prices.cached_input, "cached"), line(prices.output, "out")]
      : "–";
  return [`${currency}/1M tokens`, cell];
}
