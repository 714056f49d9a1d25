// The frame around the sections: signing in, tabs, and keeping up with the device.

import { useToken } from "./api.js";
import { onStatus, refresh } from "./device.js";
import { byId, onSubmit, openTab } from "./parts.js";
import "./classes.js";
import "./history.js";
import "./look.js";
import "./teach.js";
import "./unknowns.js";

const POLL_MS = 1500;

function showSignIn(needed) {
  byId("sign-in").hidden = !needed;
  document.querySelector("main").hidden = document.querySelector("nav").hidden = needed;
}

function takeTokenFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    useToken(token);
    history.replaceState(null, "", location.pathname);
  }
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
    byId("trouble").hidden = true;
  } catch (error) {
    if (error.status === 401) showSignIn(true);
    byId("trouble").hidden = error.status === 401;
    byId("trouble").textContent = `${error.message} Trying again…`;
  }
  setTimeout(poll, POLL_MS);
}

onStatus((status) => {
  showSignIn(false);
  byId("model").textContent = `${status.model} · ${status.backend}`;
});

onSubmit(
  byId("sign-in"),
  async () => {
    useToken(byId("token").value);
    await refresh().catch((error) => {
      throw error.status === 401 ? new Error("That is not the token.") : error;
    });
  },
  byId("sign-in-error"),
);

for (const button of document.querySelectorAll("nav button")) {
  button.onclick = () => (openTab(button.dataset.tab), scrollTo(0, 0));
}
// A photo that misses its section must not replace the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
addEventListener("hashchange", takeTokenFromLink);

takeTokenFromLink();
poll();
