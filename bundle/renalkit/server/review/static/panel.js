// The case's heading and side panel: its measurements, the patient's values and the history.

import { createElement, createStateBadge, findElement } from "./common.js";
import { STRUCTURE_LABELS } from "./tools.js";

// Text of each action in the history list.
const ACTION_LABELS = {
  outline: "outlined",
  add: "added to",
  remove: "removed from",
  paint: "painted",
  erase: "erased from",
  fill: "added a polygon to",
  cut: "cut a polygon from",
  interpolate: "interpolated",
  islands: "removed islands",
  clear: "deleted",
  aorta: "drew the aortic region",
  undo: "undid a step",
  redo: "redid a step",
  accept: "accepted it",
  reject: "rejected it:",
  "changed elsewhere": "found the mask changed by another program",
  segment: "segmented it again",
  measure: "supplied a mask",
  inputs: "changed:",
  write: "computed new values:",
  resume: "brought this scan back",
  fail: "ran the cohort, which failed:",
};

function describeEvent({ action, by, at, side, structure, reason, changes }) {
  const noun = structure ? STRUCTURE_LABELS[structure].toLowerCase() : side && "kidney";
  const object = noun && ["the", side, noun].filter(Boolean).join(" ");
  return [at.slice(0, 16).replace("T", " "), by, ACTION_LABELS[action], object, reason, changes].filter(Boolean).join(
    " ",
  );
}

export function clearPanel(title) {
  findElement("#case h1").textContent = title;
  for (const id of ["#about", "#overview", "#numbers", "#history"]) findElement(id).replaceChildren();
  findElement("#patient").reset();
}

/** Display a view response, with the case's `subject` and the `reader` who signs. */
export function showPanel(view, subject, reader) {
  findElement("#case h1").textContent = view.name;
  const description = [`Subject ${subject}`, view.date].filter(Boolean).join(", ");
  findElement("#about").replaceChildren(createStateBadge(view.state), ` ${description}. You sign as ${reader}.`);
  // The server's template has escaped all text in `view.numbers`.
  Object.assign(findElement("#numbers"), { innerHTML: view.numbers, className: view.complete ? "" : "unfinished" });
  findElement("#overview").replaceChildren(findElement("#numbers #summary"));
  findElement("#history").replaceChildren(...view.events.map((event) => createElement("li", {}, describeEvent(event))));
  const { elements } = findElement("#patient");
  elements.typical.parentElement.hidden = view.series;
  for (const [name, value] of Object.entries(view.patient)) {
    if (document.activeElement === elements[name]) continue;
    elements[name].value = { true: "yes", false: "no" }[value] ?? value ?? "";
  }
}
