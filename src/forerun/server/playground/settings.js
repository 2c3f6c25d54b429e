// The settings, kept in localStorage as {version, values}. A change writes only its own value, so tabs agree.

import { byId } from "./dom.js";
import { notify } from "./notices.js";
import { openPanel } from "./panels.js";

const NAME = "forerun.settings";
const VERSION = 1;
const form = byId("settings");
const fields = form.elements;

const property = (field) => (field.type === "checkbox" ? "checked" : "value");

function stored() {
  const record = JSON.parse(localStorage.getItem(NAME)) ?? { version: VERSION, values: {} };
  if (record.version !== VERSION) throw new RangeError("a newer forerun wrote them");
  return record.values;
}

function readable() {
  try {
    return { ...stored() };
  } catch (error) {
    if (error instanceof SyntaxError) return {}; // damaged, so the next change replaces them
    throw error;
  }
}

export function remember(name, value) {
  try {
    localStorage.setItem(
      NAME,
      JSON.stringify({ version: VERSION, values: { ...readable(), [name]: value } }),
    );
  } catch (error) {
    notify(
      "settings",
      `This browser cannot save the settings (${error.message}). They last until the page closes.`,
    );
  }
}

// Fills the form, and gives the values.
function restore() {
  try {
    const values = stored();
    for (const field of fields) {
      if (!(field.name in values) || field[property(field)] === values[field.name]) continue;
      field[property(field)] = values[field.name];
      field.dispatchEvent(new Event("change"));
    }
    return values;
  } catch (error) {
    notify("settings", `The saved settings cannot be read (${error.message}), so these are the defaults.`);
    return {};
  }
}

export const setting = (name) => fields[name][property(fields[name])];
export const onSetting = (name, action) => fields[name].addEventListener("change", action);

export function askForKey() {
  openPanel("options");
  fields.key.focus();
}

// Shows the first wrong value, if there is one.
export function settingsAreValid() {
  if (!form.checkValidity()) openPanel("options");
  return form.reportValidity();
}

// The settings as the fields of a request. Those that are empty are the server's to choose.
export function sampling() {
  const numbers = [...fields].filter((field) => field.type === "number" && field.value !== "");
  return {
    seed: Math.floor(Math.random() * 1e6),
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
    enable_thinking: { on: true, off: false }[setting("thinking")],
    speculate: setting("speculate"),
  };
}

export const lastModel = restore().model;

form.addEventListener("input", ({ target }) => remember(target.name, setting(target.name)));
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("storage", (event) => event.key === NAME && restore());
