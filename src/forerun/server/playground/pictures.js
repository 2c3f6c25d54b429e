// The pictures that wait to be sent, as data URLs. They come by the button, by pasting and by dropping.

import { byId, element, iconButton } from "./dom.js";
import { chosenModel, sees } from "./models.js";
import { dismiss, notify } from "./notices.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_MIB = 32; // as on the server
const [tray, chooser] = [byId("attached"), byId("files")];

export function thumbnail(url) {
  return Object.assign(element("img"), { src: url, alt: "An attached picture" });
}

export const attached = () => [...tray.querySelectorAll("img")].map((picture) => picture.src);
export const clearAttached = () => tray.replaceChildren();

// Says so if the chosen model cannot take pictures.
export function modelSees() {
  if (sees(chosenModel())) return true;
  notify("pictures", `${chosenModel()?.id ?? "This model"} cannot see pictures. Choose a model that can.`);
  return false;
}

async function read(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF picture.`);
  if (file.size > MOST_MIB << 20) throw new Error(`${file.name} is over ${MOST_MIB} MiB. Scale it down.`);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  const picture = thumbnail(reader.result ?? "");
  await picture.decode().catch(() => Promise.reject(new Error(`${file.name} cannot be read as a picture.`)));
  return picture;
}

async function attach(files) {
  dismiss("pictures");
  if (!modelSees()) return;
  for (const file of files) {
    try {
      const remove = iconButton("close", `Remove ${file.name}`, () => {
        remove.parentNode.remove();
        byId("message").focus();
      });
      tray.append(element("span", "", await read(file), remove));
    } catch (error) {
      notify("pictures", error.message);
    }
  }
}

chooser.accept = TYPES.join();
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = "";
});
byId("attach").addEventListener("click", () => chooser.click());
byId("message").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of their text beside the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
