// What the camera sees, and trying a photo.

import { get, getBlob, upload } from "./api.js";
import { boxes } from "./boxes.js";
import { onStatus, status } from "./device.js";
import { attempt, byId, count, make, onPhotos, openTab, picture, show, toast, verdict } from "./parts.js";
import { notThis, stage } from "./teach.js";

const FRAME_MS = 200;
const STATES = { watching: "Live", waiting: "Waiting", ended: "Ended" };

let frame = null;
let framesShown = null;

async function showLive() {
  const live = await get("live");
  if (live.state === "waiting") {
    frame = null;
  } else if (!frame || live.frames !== framesShown) {
    frame = await getBlob("live/frame");
    framesShown = live.frames;
    await show(byId("live-frame"), frame);
  }
  showAnswer(live.seen, frame ? "" : (live.problem ?? "Connecting…"));
  if (frame && live.seen?.objects) byId("live-boxes").append(boxes(live.seen.objects, live.area));
  byId("live-state").textContent = `${STATES[live.state]} · ${live.source}`;
  byId("live-state").className = `badge ${live.state}`;
}

function showAnswer(seen, problem) {
  byId("live-frame").hidden = byId("live-shot").disabled = byId("live-not-this").disabled = Boolean(problem);
  byId("live-problem").textContent = problem;
  byId("live-boxes").replaceChildren();
  byId("live-answer").replaceChildren(...(seen ? verdict(seen) : [make("span.quiet", {}, "No answer yet")]));
}

async function follow() {
  if (status?.live && !document.hidden && byId("live").offsetParent) {
    await showLive().catch((error) => {
      frame = null;
      showAnswer(null, error.message); // an old picture must not pass for a live one
      byId("live-state").className = "badge";
      byId("live-state").textContent = STATES.waiting;
    });
  }
  setTimeout(follow, FRAME_MS);
}

function ranking(top) {
  const rows = top.slice(0, 3).flatMap(({ label, score }) => {
    const bar = make("i", { title: `Score ${score.toFixed(2)}` });
    bar.style.width = `${Math.min(Math.max(100 * score, 3), 100)}%`;
    return [make("span", {}, label), bar];
  });
  return make("div.ranking.small.quiet", {}, rows);
}

async function scene(file, answer) {
  const image = make("img", { alt: file.name });
  await show(image, file);
  const marks = image.naturalWidth && boxes(answer.objects, [0, 0, image.naturalWidth, image.naturalHeight]);
  return make("div.scene", {}, make("div.screen", {}, image, marks), make("div.verdict", {}, verdict(answer)));
}

async function tryPhoto(file) {
  byId("try-result").replaceChildren();
  byId("try-wrong").hidden = true;
  const [answer] = await upload("predict", [file], status.limits);
  const result = answer.error
    ? make("p.error", {}, `${file.name} ${answer.error}.`)
    : answer.objects
    ? await scene(file, answer)
    : make("div.tried", {}, picture(file), make("div", {}, make("div.verdict", {}, verdict(answer)), ranking(answer.top)));
  byId("try-result").replaceChildren(result);
  byId("try-wrong").hidden = !answer.label;
  byId("try-not-this").onclick = () => attempt(byId("try"), () => notThis(file).then(() => tryPhoto(file)));
}

onPhotos(byId("try"), ([file]) => attempt(byId("try"), () => tryPhoto(file)));

const snapshot = () => new File([frame], "camera.jpg", { type: frame.type });

byId("live-not-this").onclick = () => attempt(byId("live-not-this"), () => notThis(snapshot()));
byId("live-shot").onclick = () => {
  const ready = stage([snapshot()]);
  toast(`${count(ready, "photo")} ready to teach with.`, ["Name it", () => (openTab("teach"), byId("teach-name").focus())]);
};

onStatus((now) => (byId("live").hidden = !now.live));
follow();
