// The classes, and a sheet for each that renames it, removes it, or removes some of its shots.

import { get, post } from "./api.js";
import { onStatus, status } from "./device.js";
import { changed } from "./history.js";
import { NOT_THIS, attempt, byId, choices, count, make, onSubmit, openSheet, openTab, picture } from "./parts.js";

const SHOWN = 120; // a search finds the rest

let classes = [];
let strangers = []; // the ids of the shots of "Not this"

function showClasses() {
  const wanted = byId("search").value.trim().toLowerCase();
  const found = classes.filter(({ name }) => name.toLowerCase().includes(wanted));
  const taught = found.filter(({ shots }) => shots).slice(0, SHOWN);
  const base = found.filter(({ shots }) => !shots).slice(0, SHOWN);
  const rest = found.length - taught.length - base.length;
  if (strangers.length && !wanted) taught.push({ name: NOT_THIS, unknown: true, shots: strangers.length, photos: strangers });
  byId("taught").replaceChildren(...taught.map(card));
  byId("base").replaceChildren(...base.map((each) => make("button", { onclick: () => open(each) }, each.name)));
  byId("base-title").hidden = !base.length;
  byId("class-count").textContent = classes.length;

  const nothing = classes.length ? "No class has such a name." : "There are none yet. Teach one from a few photos.";
  byId("classes-note").textContent = !found.length ? nothing : rest ? `And ${rest} more. Search to find them.` : "";
}

const summary = ({ shots, base, unknown }) =>
  `${count(shots, "shot")}${base ? ", and the model's own" : unknown ? ", no label" : ""}`;

function card(each) {
  return make(
    each.unknown ? "button.class.not-this" : "button.class",
    { onclick: () => open(each) },
    make("span.mosaic", {}, each.photos.slice(0, 3).map((id) => picture(`photos/${id}`))),
    make("span", {}, each.name),
    make("span.quiet.small", {}, summary(each)),
  );
}

function open(each) {
  const error = make("p.error", { role: "alert" });
  const marked = new Set();
  const remove = make("button.danger");
  const label = () => (remove.textContent = `Remove ${marked.size ? count(marked.size, "shot") : each.unknown ? "all" : "class"}`);
  label();
  remove.onclick = () =>
    attempt(remove, async () => {
      const target = each.unknown ? { unknown: true } : { name: each.name };
      const { change } = await post("remove", { ...target, shots: marked.size ? [...marked] : null });
      byId("sheet").close();
      await changed(`Removed ${marked.size ? `${count(marked.size, "shot")} of ` : ""}${each.name}.`, change);
    }, error);

  const add = make("button", {}, "Add photos");
  add.onclick = () => {
    byId("sheet").close();
    byId("teach-name").value = each.unknown ? "" : each.name;
    openTab("teach");
  };

  const about = each.unknown ? `${count(each.shots, "shot")} of what must get no label` : summary(each);
  openSheet(
    each.name,
    make("p.quiet", {}, each.shots ? `${about}. Tap any that you want to remove.` : "It came with the model."),
    choices("photos", each.photos, marked, label),
    !each.unknown && renaming(each.name, error),
    error,
    make("div.row.between", {}, add, remove),
  );
}

/** A name that another class has turns the button into "Merge". */
function renaming(old, error) {
  const input = make("input", { value: old, ariaLabel: "New name", autocapitalize: "off", required: true });
  input.maxLength = status.limits.name_letters;
  const button = make("button", { disabled: true }, "Rename");
  const typed = () => input.value.trim().normalize();
  const merges = () => typed() !== old && classes.some(({ name }) => name === typed());
  input.oninput = () => {
    button.disabled = typed() === old;
    button.textContent = merges() ? "Merge" : "Rename";
  };
  return onSubmit(make("form.row", {}, input, button), async () => {
    const merge = button.textContent === "Merge";
    const { change } = await post("rename", { old, new: typed(), merge });
    byId("sheet").close();
    await changed(merge ? `Merged ${old} into ${typed()}.` : `${old} is now ${typed()}.`, change);
  }, error);
}

byId("search").oninput = showClasses;

onStatus(async (now, before) => {
  if (now.revision === before.revision) return;
  [classes, { photos: strangers }] = await Promise.all([get("classes"), get("not-this")]);
  byId("names").replaceChildren(...classes.map(({ name }) => make("option", { value: name })));
  showClasses();
});
