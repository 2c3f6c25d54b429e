// The choice of model. Those that embed or rerank cannot chat, and are left out.

import { BAD_KEY, findModel, listModels } from "./api.js";
import { button, byId, element } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { askForKey, lastModel, onSetting, remember } from "./settings.js";

const select = byId("model");
let models = [];
let asked = new URLSearchParams(location.search).get("model");
let wanted = lastModel;
let latest = null; // the listing whose failure counts

export const chosenModel = () => models.find((model) => model.id === select.value);
export const isLoaded = (model) => model.status.value === "loaded";
export const sees = (model) => Boolean(model?.architecture.input_modalities.includes("image"));

export const shortName = (id) => id.split("/").at(-1);

// Without its publisher, who would fill a phone's menu, unless two models would then look alike.
const nameOf = ({ id }) =>
  models.filter((other) => shortName(other.id) === shortName(id)).length > 1 ? id : shortName(id);

function group(label, members) {
  const made = element("optgroup", "", ...members.map((model) => new Option(nameOf(model), model.id)));
  made.label = label;
  return members.length ? [made] : [];
}

function show(listed) {
  if (JSON.stringify(listed) === JSON.stringify(models)) return; // the menu may be open
  models = listed;
  const [loaded, others] = [models.filter(isLoaded), models.filter((model) => !isLoaded(model))];
  select.replaceChildren(...group("Loaded", loaded), ...group("Loaded when first asked", others));
  wanted = select.value = (models.find((model) => model.id === wanted) ?? loaded[0] ?? others[0]).id;
  byId("attach").hidden = !sees(chosenModel());
}

async function list() {
  const all = await listModels();
  // A damaged model has no task. It comes last, and says what is wrong when it is asked.
  const listed = ["generate", null].flatMap((task) => all.filter((model) => model.task === task));
  if (!listed.length) throw new Error("This server has no chat model. Get one with `forerun pull`.");
  if (asked) {
    const found = await findModel(asked).catch(() => null);
    if (listed.some((model) => model.id === found?.id)) wanted = found.id;
    else notify("address", `This server has no chat model named ${asked}. Choose another.`);
    asked = null;
  }
  return listed;
}

export async function refreshModels() {
  const listing = (latest = list());
  try {
    show(await listing);
    dismiss("server");
  } catch (error) {
    if (listing !== latest) return;
    notify("server", error.message, error.code === BAD_KEY && button("Enter the key", askForKey));
  }
}

select.addEventListener("change", () => {
  remember("model", (wanted = select.value));
  byId("attach").hidden = !sees(chosenModel());
  dismiss("pictures");
});
onSetting("key", refreshModels);
addEventListener("focus", refreshModels);
refreshModels();
