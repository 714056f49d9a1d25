// Enrolling photos, and the report on them.

import { upload } from "./api.js";
import { onStatus, status } from "./device.js";
import { changed } from "./history.js";
import { NOT_THIS, attempt, byId, count, make, onPhotos, onSubmit, openSheet, picture, toast } from "./parts.js";

const staged = new Map(); // from each file to its tile

/** Adds photos to those that wait for a name, and returns how many wait. */
export function stage(files) {
  for (const file of files) {
    const properties = { ariaLabel: `Leave out ${file.name}`, onclick: () => unstage([file]) };
    staged.set(file, make("button", properties, picture(file)));
  }
  byId("report").replaceChildren();
  showStaged();
  return staged.size;
}

function unstage(files) {
  for (const file of files) staged.delete(file);
  showStaged();
}

function showStaged() {
  byId("staged").replaceChildren(...staged.values());
  byId("enrol").disabled = byId("teach-wrong").hidden = !staged.size;
  byId("enrol").textContent = staged.size ? `Enrol ${count(staged.size, "photo")}` : "Enrol";
}

/** `sources` are the photos that were sent, as `picture` takes them. The report calls them "image 1" and so on. */
function describe(report, sources) {
  const notes = [
    ...report.skipped.map(({ source, reason }) => [source, `Skipped: it ${reason}.`]),
    ...report.outliers.map((source) => [source, "Taken, but it disagrees with the other shots."]),
    ...report.shared.map(({ source, other }) => [source, `Taken, but it is also a shot of ${other ?? NOT_THIS}.`]),
    ...report.duplicates.map((source) => [source, "It is in this class already."]),
  ].map(([source, text]) => make("li", {}, picture(sources[source.split(" ")[1] - 1]), text));
  return make(
    "div.report",
    {},
    make("h3", {}, `${report.name ?? NOT_THIS}: ${count(report.taken.length, "shot")} taken, ${report.shots} in all`),
    notes.length > 0 && make("ul.notes", {}, notes),
    report.nearest && make("p.small", {}, `Most likely to be confused with ${report.nearest.label}.`),
    report.notices.map((notice) => make("p.small.notice", {}, notice)),
  );
}

function announce({ name, taken, change }) {
  if (!taken.length) return toast(`${name ?? NOT_THIS} has that already.`);
  return changed(name === null ? `Added ${count(taken.length, "shot")} to ${NOT_THIS}.` : `Enrolled ${name}.`, change);
}

/** For an enrolment that has no place for its report: a toast, and a sheet if there is more to say. */
export async function conclude(report, sources) {
  await announce(report);
  if ([report.skipped, report.outliers, report.shared, report.notices].some((notes) => notes.length)) {
    openSheet("Worth a look", describe(report, sources));
  }
}

export async function notThis(file) {
  await conclude(await upload("enroll", [file], status.limits, { unknown: true }), [file]);
}

/** `target` has a class's `name`, or `unknown`. */
async function enrolStaged(target) {
  const files = [...staged.keys()];
  const report = await upload("enroll", files, status.limits, target);
  unstage(files);
  byId("teach-name").value = "";
  byId("teach-name").blur(); // puts a phone's keyboard away
  byId("report").replaceChildren(describe(report, files));
  await announce(report);
}

onPhotos(byId("teach"), stage);
onSubmit(byId("teach-form"), () => enrolStaged({ name: byId("teach-name").value }), byId("teach-error"));
byId("teach-not-this").onclick = () => attempt(byId("teach-form"), () => enrolStaged({ unknown: true }), byId("teach-error"));

onStatus(({ limits }) => {
  byId("teach-name").maxLength = limits.name_letters;
  byId("limits").textContent =
    `Up to ${limits.images} photos and ${limits.megabytes} MB at once, of ${limits.megapixels} megapixels each.`;
});
