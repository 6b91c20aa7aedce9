// DOM and HTTP utilities for the worklist and the case view.

export const findElement = (selector) => document.querySelector(selector);

/** Create a DOM element. String children are inserted as text, never parsed as markup. */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Return a message as nodes, with each command between backticks in a code element. */
export const formatProse = (text) =>
  text.split(/`([^`]*)`/).map((part, index) => index % 2 ? createElement("code", {}, part) : part);

export const createStateBadge = (state) => createElement("span", { className: `state ${state}` }, state);

/** Display `text` in the alert box, or hide the box if `text` is empty. */
export function showMessage(text) {
  findElement("#message").hidden = !text;
  findElement("#message").replaceChildren(...formatProse(text ?? ""));
}

/** Open the modal dialog `selector`, and resolve to the value of the button that closes it, or "" for Escape. */
export function openDialog(selector) {
  const dialog = Object.assign(findElement(selector), { returnValue: "" });
  dialog.showModal();
  return new Promise((resolve) => dialog.onclose = () => resolve(dialog.returnValue));
}

/** GET `path`, or POST `body` as JSON, and return the parsed response. An HTTP error throws with `status` set. */
export async function requestJson(path, body) {
  const postOptions = body &&
    { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, postOptions).catch(() => {
    throw new Error("The server is not responding, so the action was not applied. Start `renalkit review` again.");
  });
  const content = await response.json().catch(() => ({ detail: "Internal server error. See its terminal output." }));
  if (!response.ok) throw Object.assign(new Error(content.detail), { status: response.status });
  return content;
}
