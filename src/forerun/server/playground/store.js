// Chats in the browser's IndexedDB, which has room for pictures. A write happens whole or not at all.

import { checked, newId } from "./chat.js";

const otherTabs = new BroadcastChannel("forerun.chats");
let database = null;

function result(request) {
  return new Promise((resolve, reject) => {
    request.addEventListener("success", () => resolve(request.result));
    request.addEventListener("error", () => reject(request.error));
  });
}

async function connect() {
  const opening = indexedDB.open("forerun", 1);
  opening.addEventListener("upgradeneeded", () => {
    // The list is read from this index alone.
    opening.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]);
  });
  const opened = await result(opening).catch((error) => {
    database = null; // the next use tries again
    throw error.name === "VersionError" ? new Error("a newer forerun has taken over its storage") : error;
  });
  for (const event of ["versionchange", "close"]) {
    opened.addEventListener(event, () => {
      opened.close();
      database = null;
    });
  }
  return opened;
}

async function transact(mode, work) {
  const transaction = (await (database ??= connect())).transaction("chats", mode);
  const ended = new Promise((resolve, reject) => {
    transaction.addEventListener("complete", resolve);
    transaction.addEventListener("abort", () => reject(transaction.error));
  });
  const [value] = await Promise.all([work(transaction.objectStore("chats")), ended]);
  return value;
}

// Each as {id, title}, the latest first.
export function listChats() {
  return transact("readonly", async (chats) => {
    const [listed, walk] = [[], chats.index("listing").openKeyCursor(null, "prev")];
    for (let cursor; (cursor = await result(walk)); cursor.continue()) {
      listed.push({ id: cursor.primaryKey, title: String(cursor.key[1]) });
    }
    return listed;
  });
}

export async function loadChat(id) {
  const record = await transact("readonly", (chats) => result(chats.get(id)));
  return record && checked(record);
}

// If another tab has written it meanwhile, this becomes a chat of its own. Says whether it did.
export async function saveChat(chat) {
  const { id, revision } = await transact("readwrite", async (chats) => {
    const stored = await result(chats.get(chat.id));
    const overtaken = stored && stored.revision !== chat.revision;
    const record = { ...chat, id: overtaken ? newId() : chat.id, revision: chat.revision + 1 };
    chats.put(record);
    return record;
  });
  const copied = id !== chat.id;
  Object.assign(chat, { id, revision });
  otherTabs.postMessage(id);
  return copied;
}

export async function deleteChat(id) {
  await transact("readwrite", (chats) => chats.delete(id));
  otherTabs.postMessage(id);
}

export const onChangeElsewhere = (action) =>
  otherTabs.addEventListener("message", (event) => action(event.data));
