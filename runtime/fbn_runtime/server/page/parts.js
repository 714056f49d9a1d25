// The parts that every section builds with. Text only ever becomes text nodes, whatever a name holds.

import { getBlob } from "./api.js";

export const byId = (id) => document.getElementById(id);
export const NOT_THIS = "“Not this”";
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

/** make("p.quiet", {title: "…"}, "text", child). Children that are null or false are left out. */
export function make(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export function show(image, blob) {
  const url = URL.createObjectURL(blob);
  image.src = url;
  return image.decode().catch(() => {}).finally(() => URL.revokeObjectURL(url));
}

const inView = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    inView.unobserve(target);
    getBlob(target.dataset.path).then((blob) => show(target, blob), () => {});
  }
}, { rootMargin: "400px" });

/** From a file, or from a path of the API, which an <img> could not send the token to. */
export function picture(source) {
  const image = make("img", { alt: source.name ?? "" });
  if (source instanceof Blob) {
    show(image, source);
  } else {
    image.dataset.path = source;
    inView.observe(image);
  }
  return image;
}

/** The photos `folder`/ID, each of which a tap moves into or out of the set `chosen`. */
export function choices(folder, ids, chosen, changed) {
  const tiles = ids.map((id, index) => {
    const tile = make("button", { ariaLabel: `Photo ${index + 1}` }, picture(`${folder}/${id}`));
    tile.setAttribute("aria-pressed", chosen.has(id));
    tile.onclick = () => {
      if (!chosen.delete(id)) chosen.add(id);
      tile.setAttribute("aria-pressed", chosen.has(id));
      changed();
    };
    return tile;
  });
  return make("div.photos", {}, tiles);
}

export function verdict({ label, confidence, top, objects }) {
  if (objects) {
    const names = objects.map((found) => found.label);
    const tally = [...new Set(names)].map((name) => `${name}\u00a0×\u00a0${names.filter((each) => each === name).length}`);
    return [make("strong", {}, names.length ? count(names.length, "object") : "Nothing"), make("span.quiet", {}, tally.join(", "))];
  }
  const nearest = top.length ? `Most like ${top[0].label}` : "No class is enrolled yet";
  return label === null
    ? [make("strong.warn", {}, "Unknown"), make("span.quiet", {}, nearest)]
    : [make("strong", {}, label), make("span.quiet", {}, `${Math.round(100 * confidence)}% sure`)];
}

let toastTimer;

/** `action` is a label and a function. */
export function toast(message, action) {
  const box = byId("toast");
  const hide = () => box.replaceChildren();
  const button = action && make("button", { onclick: () => (hide(), action[1]()) }, action[0]);
  box.replaceChildren(make("span", {}, message), button || "");
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hide, 7000);
}

/** Runs `work` once at a time, with `node` shown as busy. A failure goes into `errorBox`, or else into a toast. */
export async function attempt(node, work, errorBox) {
  if (node.hasAttribute("aria-busy")) return;
  node.setAttribute("aria-busy", true);
  errorBox?.replaceChildren();
  try {
    await work();
  } catch (error) {
    if (errorBox) errorBox.textContent = error.message;
    else toast(error.message);
  } finally {
    node.removeAttribute("aria-busy");
  }
}

export function onSubmit(form, work, errorBox) {
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(form, work, errorBox);
  };
  return form;
}

/** Hands `take` the photos that are chosen, taken or dropped anywhere in `section`. */
export function onPhotos(section, take) {
  for (const input of section.querySelectorAll("input[type=file]")) {
    input.onchange = () => {
      if (input.files.length) take([...input.files]);
      input.value = "";
    };
  }
  section.ondragover = () => section.classList.add("dropping");
  section.ondragleave = () => section.classList.remove("dropping");
  section.ondrop = (event) => {
    section.classList.remove("dropping");
    if (event.dataTransfer.files.length) take([...event.dataTransfer.files]);
  };
}

export function openSheet(title, ...children) {
  const sheet = byId("sheet");
  const close = make("button.plain", { onclick: () => sheet.close() }, "Close");
  const heading = make("div.row.between", {}, make("h2", { id: "sheet-title" }, title), close);
  sheet.replaceChildren(make("div.card", {}, heading, ...children));
  sheet.onclick = (event) => {
    if (event.target === sheet) sheet.close(); // the backdrop
  };
  sheet.showModal();
}

export function openTab(name) {
  document.body.dataset.tab = name;
  for (const button of document.querySelectorAll("nav button")) {
    button.setAttribute("aria-current", button.dataset.tab === name);
  }
  document.querySelector(`section[data-tab=${name}]:not([hidden])`).scrollIntoView({ block: "nearest" });
}
