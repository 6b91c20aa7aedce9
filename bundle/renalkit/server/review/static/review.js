// The case view: navigation between cases, and the queue of a reader's actions.

import { findElement, openDialog, requestJson, showMessage } from "./common.js";
import { isTyping } from "./gestures.js";
import { clearPanel, showPanel } from "./panel.js";
import { decodeStack } from "./stack.js";
import { ToolBar } from "./tools.js";
import { Viewer } from "./viewer.js";
import * as worklist from "./worklist.js";

// HTTP status of an action that is based on an outdated view.
const OUT_OF_DATE_STATUS = 409;
// HTTP status of an action that the reader must confirm.
const UNCONFIRMED_STATUS = 428;
// Idle time before the complete view is requested, in ms, so that it does not delay the next stroke. Heuristic.
const IDLE_DELAY_MS = 800;
// Minimum display time before a decision on a mask that another window has changed, in ms. Heuristic.
const MIN_DISPLAY_MS = 1500;
// `advancedKey` is the case that the last decision led on to, and `comparedVersion` that of the growth on display.
let failureCount = 0, changedAtMs = -Infinity, advancedKey = null, comparedVersion = null;
const viewer = new Viewer(findElement(".viewer")), toolBar = new ToolBar(viewer, submitAction);
// The displayed case, its last view response, the prefetched slices of the next case, and the job queue.
let currentKey = null, view = null, prefetched = {}, queue = Promise.resolve(), pendingJobCount = 0;

const buildCaseUrl = (caseKey, route) =>
  `cases/${encodeURIComponent(caseKey)}/${route}?whole=${findElement("#whole").checked}`;
const getReader = () => findElement("#reader").value.trim() || findElement("#reader").defaultValue;
const fetchStack = (caseKey) => requestJson(buildCaseUrl(caseKey, "pictures")).then(decodeStack);

/** Run `job` after all queued jobs, so that rapid strokes and key presses are applied in order. Return its promise. */
function enqueueJob(job) {
  findElement("#case").classList.toggle("busy", ++pendingJobCount);
  return queue = queue.then(job).catch((error) => {
    failureCount++;
    showMessage(error.message);
    viewer.drawPanes();
  }).finally(() => findElement("#case").classList.toggle("busy", --pendingJobCount));
}

/** Display a view response. `stack` holds preloaded slices; they are fetched if the volume key has changed. */
async function showView(response, stack) {
  if (stack?.key !== response.key && (!view || view.key !== response.key)) stack = await fetchStack(currentKey);
  if (view && view.scan !== response.scan) viewer.clearPanes();
  await (stack ? viewer.showStack(stack, response.layers) : viewer.updateLayers(response.layers));
  view = response;
  const row = worklist.findRow(currentKey);
  row.state = view.state;
  showPanel(view, row.subject, getReader());
  findElement("#undo").disabled = !view.can_undo;
  findElement("#redo").disabled = !view.can_redo;
  toolBar.showStructures(view.structures);
  if (stack && findElement("#visit").value) await showComparedVisit();
  // The growth follows an edit, outside the queue so that the registration does not delay the next stroke.
  else if (view.complete && comparedVersion !== view.version) {
    showComparedVisit().catch(({ message }) => showMessage(message));
  }
  if (!view.complete) setTimeout(fetchCompleteView, view.state === "edited" ? IDLE_DELAY_MS : 0, currentKey, view);
}

/** Display the visit that the menu selects, if any, beside this one. */
async function showComparedVisit() {
  const otherKey = findElement("#visit").value;
  comparedVersion = view?.version;
  if (!view || !otherKey) return viewer.showComparison(null);
  const volumeKey = view.key;
  const visit = await requestJson(`${buildCaseUrl(currentKey, "visit")}&other=${encodeURIComponent(otherKey)}`);
  const stack = await decodeStack(visit.stack);
  if (view?.key === volumeKey && findElement("#visit").value === otherKey) {
    await viewer.showComparison({ ...visit, stack });
  }
}

/** Display a view that no action of this tab caused. A new version delays the next decision. */
function showRefreshedView(response) {
  if (response.version !== view.version) changedAtMs = performance.now();
  return showView(response);
}

/** Fetch the validation flags and time-series curves, unless `partialView` is no longer the current view. */
function fetchCompleteView(caseKey, partialView) {
  if (view !== partialView) return;
  if (viewer.stroke || pendingJobCount) return setTimeout(fetchCompleteView, IDLE_DELAY_MS, caseKey, partialView);
  requestJson(`${buildCaseUrl(caseKey, "view")}&complete=true`).then(
    (response) => enqueueJob(() => view === partialView && showRefreshedView(response)),
    (error) => view === partialView && showMessage(error.message),
  );
}

/** Return the nearest row that satisfies `predicate`. `direction` is "before", "after" or "wrap". */
function findAdjacentRow(direction, predicate = (row) => row.state !== "failed") {
  const index = worklist.order.findIndex((row) => row.key === currentKey);
  const [before, after] = [worklist.order.slice(0, Math.max(index, 0)), worklist.order.slice(index + 1)];
  return (direction === "wrap" ? [...after, ...before] : direction === "after" ? after : before.reverse()).find(
    predicate,
  );
}

async function openCase() {
  const requestedKey = decodeURIComponent(location.hash.slice(1)) || null;
  const isAdvance = requestedKey === advancedKey;
  advancedKey = null;
  // A restarted server may not know the previous case. It writes every outdated case when it starts.
  if (currentKey) await requestJson(buildCaseUrl(currentKey, "leave"), {}).catch(() => null);
  if (!requestedKey || !worklist.findRow(requestedKey)) await worklist.loadRows();
  [currentKey, view] = [worklist.findRow(requestedKey)?.key ?? null, null];
  findElement("#worklist").hidden = currentKey;
  findElement("#case").hidden = !currentKey;
  if (!currentKey) return;
  delete viewer.root.dataset.ready;
  clearPanel(worklist.findRow(currentKey).case);
  const visits = worklist.listOtherVisits(currentKey).map((row) =>
    new Option(`Beside ${row.date}, ${row.case}`, row.key)
  );
  findElement("#visit").replaceChildren(new Option("This visit alone", ""), ...visits);
  findElement("#visit").hidden = !visits.length;
  findElement("#report").href = `results/${encodeURIComponent(currentKey)}/report.html`;
  for (const [id, row] of [["#previous", findAdjacentRow("before")], ["#next", findAdjacentRow("after")]]) {
    Object.assign(findElement(id), { hidden: !row, href: row ? worklist.getCaseLink(row) : "#" });
  }
  toolBar.reset();
  viewer.clearPanes();
  viewer.focus();
  const stackPromise = prefetched.url === buildCaseUrl(currentKey, "pictures")
    ? prefetched.stack
    : fetchStack(currentKey);
  const [response, stack] = await Promise.all([requestJson(buildCaseUrl(currentKey, "view")), stackPromise]);
  const row = worklist.findRow(currentKey);
  if (row.state !== response.state && !worklist.needsDecision(response)) {
    // Another tab has decided this case since the worklist was loaded.
    row.state = response.state;
    if (isAdvance) return advanceToUndecided();
    changedAtMs = performance.now();
    showMessage(`This case has just been ${response.state} in another tab.`);
  }
  await showView(response, stack);
  // Errors are ignored here: the first outline request fails in the same way and displays the message.
  requestJson(buildCaseUrl(currentKey, "prepare"), {}).catch(() => null);
  const nextRow = findAdjacentRow("wrap", worklist.needsDecision);
  prefetched = nextRow
    ? { url: buildCaseUrl(nextRow.key, "pictures"), stack: fetchStack(nextRow.key).catch(() => null) }
    : {};
}

function advanceToUndecided() {
  const nextRow = findAdjacentRow("wrap", worklist.needsDecision);
  [view, advancedKey] = [null, nextRow?.key ?? null];
  location.hash = nextRow ? worklist.getCaseLink(nextRow) : "";
}

/** Return the state that a decision applies to. `version` is false within MIN_DISPLAY_MS of an external change. */
function captureDisplayedState() {
  return { failureCount, version: performance.now() - changedAtMs > MIN_DISPLAY_MS && view?.version };
}

/** Queue `action`. With `displayedState`, skip it if a job has failed or the version has changed since then. */
function submitAction(action, details = {}, displayedState = null) {
  // A case cannot be edited, accepted or rejected until it is displayed.
  const targetKey = view && currentKey;
  return enqueueJob(async () => {
    if (!view || targetKey !== currentKey) return;
    if (displayedState && displayedState.failureCount !== failureCount) return;
    if (displayedState && displayedState.version !== view.version) {
      return showMessage("This case has just changed. Look at it, and decide again.");
    }
    showMessage();
    try {
      const response = await postAction({ action, by: getReader(), version: view.version, ...details });
      if (!response) return;
      if (response.version) return await showView(response);
    } catch (error) {
      if (error.status === OUT_OF_DATE_STATUS) {
        await showRefreshedView(await requestJson(buildCaseUrl(currentKey, "view")));
      }
      throw error;
    }
    worklist.findRow(currentKey).state = `${action}ed`;
    advanceToUndecided();
  });
}

/** Send an action, and return the response, or null if the reader declines the server's request for confirmation. */
async function postAction(request) {
  try {
    return await requestJson(buildCaseUrl(currentKey, "action"), request);
  } catch (error) {
    if (error.status !== UNCONFIRMED_STATUS) throw error;
    findElement("#question").textContent = error.message;
    return await openDialog("#confirmation") ? postAction({ ...request, is_confirmed: true }) : null;
  }
}

function handleNavigation() {
  showMessage();
  enqueueJob(openCase);
}

function refreshView() {
  enqueueJob(async () => {
    const response = view && await requestJson(buildCaseUrl(currentKey, "view"));
    if (response && (response.version !== view.version || response.key !== view.key)) await showRefreshedView(response);
  });
}

findElement("#whole").onchange = refreshView;
findElement("#visit").onchange = () => enqueueJob(showComparedVisit);
findElement("#accept").onclick = () => submitAction("accept", {}, captureDisplayedState());
for (const action of ["undo", "redo"]) findElement(`#${action}`).onclick = () => submitAction(action);
findElement("#help").onclick = () => openDialog("#keys");
findElement("#reject").onclick = async () => {
  findElement("#reason").value = "";
  const displayedState = captureDisplayedState();
  if (await openDialog("#rejection")) submitAction("reject", { reason: findElement("#reason").value }, displayedState);
};
findElement("#patient").onchange = ({ target }) =>
  target.reportValidity() && submitAction("patient", { patient: { [target.name]: target.value } });
// After the pointer has used a control, the keys go to the slice again. A keyboard user's focus stays where it is.
for (const id of ["#tools", "#options", "#patient", ".viewer > .bar"]) {
  findElement(id).addEventListener("keydown", ({ key, target }) => {
    if (key === "Enter" && target.matches("[type=number]")) setTimeout(() => viewer.focus());
  });
  findElement(id).addEventListener("pointerup", ({ target }) => {
    if (target.closest("select")) {
      target.closest("select").addEventListener("change", () => viewer.focus(), { once: true });
    } else if (!target.matches("[type=number]")) {
      setTimeout(() => document.querySelector("dialog[open]") || viewer.focus());
    }
  });
}
findElement("#message").onclick = () => showMessage();
// Each tab keeps its own reader. The name that was typed last is only the default of a new tab.
const reader = sessionStorage.getItem("reader") ?? localStorage.getItem("reader") ?? findElement("#reader").value;
sessionStorage.setItem("reader", findElement("#reader").value = reader);
findElement("#reader").oninput = ({ target }) => {
  for (const storage of [sessionStorage, localStorage]) storage.setItem("reader", target.value);
};
// If the server was down at the previous click, the address is already the worklist's, and no hashchange follows.
findElement("#home").onclick = () => void (location.hash || handleNavigation());
addEventListener("keydown", (event) => {
  // An unfinished stroke takes only the keys of the tools, which cancel it.
  if (!currentKey || isTyping(event) || (viewer.stroke && !/^\d$/.test(event.key))) return;
  const key = event.key.toLowerCase(), isCommand = event.ctrlKey || event.metaKey;
  // Some keyboard layouts type the brackets with AltGr or Option.
  if (["[", "]"].includes(key) && !event.metaKey) return toolBar.stepBrushSize(key === "]" ? 1 : -1);
  if (event.repeat || event.altKey) return;
  if (key === "escape") return showMessage();
  if (key === "b" && !isCommand) {
    const menu = findElement("#visit");
    menu.selectedIndex = (menu.selectedIndex + 1) % menu.length;
    return enqueueJob(showComparedVisit);
  }
  const shortcut = isCommand ? { z: event.shiftKey ? "y" : "u", y: "y" }[key] : key;
  const control = [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === shortcut);
  if (!control?.offsetWidth) return;
  event.preventDefault();
  control.click();
});
addEventListener("hashchange", handleNavigation);
addEventListener("focus", refreshView);
addEventListener("pagehide", () => currentKey && navigator.sendBeacon(buildCaseUrl(currentKey, "leave")));
enqueueJob(openCase);
