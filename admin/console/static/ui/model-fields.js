// Fields that choose a model.
import { useDebounced } from "../hooks.js";
import { useModelNames } from "../models.js";
import { html, useId } from "../preact.js";
import { Field } from "./forms.js";

/** A choice of this appliance's base models. With one model, there is no field. */
export function ModelSelect({ models, offersAll, label = "Model", ...field }) {
  if (!models.areSeveral) return null;
  const names = models.here.map(({ name }) => [name, name]);
  const options = new Map(offersAll ? [["", "All"], ...names] : names);
  return html`<${Field} label=${label} name="model" options=${options} ...${field} />`;
}

/** Takes any name, and suggests those of `useModelNames` that `offers` accepts. */
export function ModelNameField({ may, models, offers, ...field }) {
  const list = useId();
  const names = useModelNames(may, models, useDebounced(field.value.trim().slice(0, 128)));
  const option = ({ name, about }) => html`<option value=${name} label=${about} />`;
  return html`
    <${Field} list=${list} maxlength="1024" ...${field} />
    <datalist id=${list}>${names.filter(offers).map(option)}</datalist>
  `;
}
