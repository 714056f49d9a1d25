// Groups of unknown sightings, to name, to call "Not this", or to discard.

import { get, post } from "./api.js";
import { onStatus } from "./device.js";
import { NOT_THIS, attempt, byId, choices, count, make, onSubmit } from "./parts.js";
import { conclude } from "./teach.js";

const FOLDER = "unknowns/photos";
const PHOTOS = 12; // of a group, until all are asked for

let isStale = true;
let isTouched = false; // while the user works on a group, new sightings must not change it

async function load() {
  const groups = await get("unknowns");
  const alike = groups.filter(({ sightings }) => sightings.length > 1);
  const singles = groups.flatMap(({ sightings }) => (sightings.length === 1 ? sightings : []));
  const boxes = alike.map(({ sightings, nearest }) => {
    const when = new Date(sightings.at(-1).time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const hint = nearest ? `Most like ${nearest} · ${when}` : when;
    return box({ title: `${sightings.length} alike`, hint, sightings: [...sightings].reverse(), ticked: true });
  });
  if (singles.length) {
    boxes.push(box({ title: `${singles.length} seen once`, hint: "Tap those that show one thing.", sightings: singles }));
  }
  byId("groups").replaceChildren(...boxes);
  byId("unknowns-hint").textContent = groups.length
    ? `Tick the photos, and name them. ${NOT_THIS} is for what must get no label.`
    : "Nothing is waiting. What the camera cannot name will show here.";
  isStale = isTouched = false;
}

/** Naming and discarding act only on the photos that are shown and ticked. */
function box(group, shown = group.sightings.slice(0, PHOTOS)) {
  const ids = shown.map(({ id }) => id);
  const chosen = new Set(group.ticked ? ids : []);
  const input = make("input", { placeholder: "Its name", ariaLabel: "Name for these sightings", required: true });
  input.setAttribute("list", "names");
  input.setAttribute("autocapitalize", "off");
  const enrol = make("button.main");
  const discard = make("button.plain", { onclick: () => attempt(discard, () => drop([...chosen])) }, "Discard");
  const refuse = make("button.plain", {}, "Not this");
  refuse.onclick = () => attempt(refuse, () => name({ unknown: true }, [...chosen]), error);
  const label = () => {
    enrol.textContent = `Enrol ${chosen.size || ""}`;
    enrol.disabled = refuse.disabled = discard.disabled = !chosen.size;
  };
  label();

  const error = make("p.error", { role: "alert" });
  const all = make("button.plain", { onclick: () => node.replaceWith(box(group, group.sightings)) }, "Show all");
  const node = make(
    "div.group",
    {},
    make("div.row.between", {}, make("h3", {}, group.title), make("div.row", {}, refuse, discard)),
    make("p.quiet.small", {}, group.hint),
    choices(FOLDER, ids, chosen, label),
    shown.length < group.sightings.length && all,
    onSubmit(make("form.row", {}, input, enrol), () => name({ name: input.value }, [...chosen]), error),
    error,
  );
  return node;
}

async function name(target, ids) {
  await conclude(await post("unknowns/name", { ...target, ids }), ids.map((id) => `${FOLDER}/${id}`));
}

async function drop(ids) {
  if (!confirm(`Delete ${count(ids.length, "sighting")} for good?`)) return;
  await post("unknowns/discard", { ids });
  await load();
}

for (const kind of ["pointerdown", "keydown"]) {
  addEventListener(kind, (event) => (isTouched = byId("groups").contains(event.target)));
}

onStatus(async (now, before) => {
  byId("unknowns").hidden = document.querySelector("nav [data-tab=unknowns]").hidden = now.unknowns === null;
  isStale ||= now.unknowns !== before.unknowns;
  if (now.unknowns !== null && (now.revision !== before.revision || (isStale && !isTouched))) await load();
});
