// What the device last said about itself. Sections listen, and fetch what has changed.

import { get } from "./api.js";

const listeners = [];
let queue = Promise.resolve();

export let status = null;

/** `listener(status, before)` runs after each refresh. At first, `before` is empty. */
export const onStatus = (listener) => listeners.push(listener);

/** One at a time, so that an older answer cannot overtake a newer one. */
export function refresh() {
  queue = queue.catch(() => {}).then(async () => {
    const now = await get("status");
    await Promise.all(listeners.map((listener) => listener(now, status ?? {})));
    status = now;
  });
  return queue;
}
