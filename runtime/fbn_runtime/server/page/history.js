// Undo and redo. Each names the change that it means, so the device refuses if another has come since.

import { get, post } from "./api.js";
import { onStatus, refresh } from "./device.js";
import { attempt, byId, make, openSheet, toast } from "./parts.js";

const own = new Set(); // the numbers of the changes that this page made
let changes = [];
let undone = [];

/** After a change to the gallery: show it, and offer to take it back. */
export async function changed(message, number) {
  own.add(number);
  await refresh();
  toast(message, number && ["Undo", () => undo(number)]);
}

function undo(number) {
  return attempt(byId("undo"), async () => {
    const answer = await post("undo", { change: number });
    await refresh();
    toast(`Undone: ${answer.undone}.`, ["Redo", () => redo(number)]);
  });
}

function redo(number) {
  return attempt(byId("redo"), async () => {
    byId("sheet").close();
    const { change } = await post("redo", { change: number });
    await changed(change ? "It is back." : "All those shots are here already.", change);
  });
}

byId("undo").onclick = () => {
  const [{ number, summary }] = changes;
  if (own.has(number) || confirm(`The last change was not made here. Undo it?\n\n${summary}`)) undo(number);
};

byId("redo").onclick = () => {
  const rows = undone.map(({ number, summary }) =>
    make("div.row.between", {}, make("span", {}, summary), make("button", { onclick: () => redo(number) }, "Redo")),
  );
  openSheet("Undone changes", ...rows);
};

onStatus(async (now, before) => {
  if (now.revision === before.revision) return;
  ({ changes, undone } = await get("history"));
  byId("undo").disabled = !changes.length;
  byId("undo").title = changes.length ? `Undo: ${changes[0].summary}` : "There is nothing to undo";
  byId("redo").hidden = !undone.length;
});
