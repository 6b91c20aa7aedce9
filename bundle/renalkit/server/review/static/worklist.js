// The worklist: filtering, sorting and rendering of the cases in review order.

import { createElement, createStateBadge, findElement, formatProse, requestJson, showMessage } from "./common.js";

// Number of rows that are rendered initially.
const PAGE_ROWS = 100;
const DECIDED_STATES = ["accepted", "rejected"];
const STATES = ["to review", "edited", ...DECIDED_STATES, "failed"];
let rows = [], visibleRowLimit = PAGE_ROWS;

export const getCaseLink = (row) => `#${encodeURIComponent(row.key)}`;
export const needsDecision = (row) => !DECIDED_STATES.includes(row.state) && row.state !== "failed";
export const findRow = (key) => rows.find((row) => row.key === key);
const needsAttention = (row) => row.urgent && row.state !== "rejected";
const matchesState = (row, filter) => !filter || (filter === "urgent" ? needsAttention(row) : row.state === filter);
/** Rows in review order. Updated only on render, so that a decision does not reorder the other cases. */
export let order = [];

export async function loadRows() {
  rows = await requestJson("worklist");
  const countRows = (predicate) => rows.filter(predicate).length;
  const stateLabels = [
    ["", "All cases"],
    ["urgent", "Need attention"],
    ...STATES.map((state) => [state, capitalise(state)]),
  ];
  fillMenu(
    "#filter",
    stateLabels.map(([value, label]) => [value, `${label} (${countRows((row) => matchesState(row, value))})`]),
  );
  const flags = [...new Set(rows.flatMap((row) => row.flags))].sort();
  fillMenu("#flag", [
    ["", "Any flag or none"],
    ...flags.map((flag) => [flag, `${flag} (${countRows((row) => row.flags.includes(flag))})`]),
  ]);
  const [acceptedCount, rejectedCount] = DECIDED_STATES.map((state) => countRows((row) => row.state === state));
  const decidedCount = acceptedCount + rejectedCount, exportedCount = countRows((row) => row.is_exported);
  Object.assign(findElement("progress"), { max: rows.length, value: decidedCount });
  findElement("#progress").textContent = `${decidedCount} of ${rows.length} decided: ${acceptedCount} accepted and ` +
    `${rejectedCount} rejected. ${countRows(needsAttention)} need attention.`;
  findElement("#export").textContent = `Export ${exportedCount} accepted ${exportedCount === 1 ? "mask" : "masks"}`;
  findElement("#export").disabled = !exportedCount;
  findElement("#growth-link").hidden = !rows.some((row) => row.has_other_visits);
  renderTable();
}

/** Return the rows of the same subject's other single volumes: the earlier ones, latest first, and then the rest. */
export function listOtherVisits(key) {
  const { subject, date, series } = findRow(key);
  const visits = rows.filter((row) =>
    row.subject === subject && row.key !== key && row.date && row.total_volume_ml && !row.series
  );
  visits.sort((a, b) => a.date.localeCompare(b.date));
  return series || !date
    ? []
    : [...visits.filter((row) => row.date < date).reverse(), ...visits.filter((row) => row.date >= date)];
}

const capitalise = (text) => text[0].toUpperCase() + text.slice(1);

/** Replace a menu's options with [value, label] pairs, and keep its selection if that is still among them. */
function fillMenu(selector, entries) {
  const menu = findElement(selector), selection = menu.value;
  menu.replaceChildren(...entries.map(([value, label]) => new Option(label, value, false, value === selection)));
}

/** Return the sort key, lowest first: urgent, edited, other undecided, rejected, accepted; then by confidence. */
function computePriority(row) {
  const rank = row.state === "rejected" || (row.state === "accepted" && !row.urgent)
    ? 4 + (row.state === "accepted")
    : row.urgent
    ? 0
    : row.state === "edited"
    ? 2
    : 3;
  return rank + (row.confidence ?? 1) / 2;
}

/** Return the filtered and sorted rows grouped by subject, with the groups ordered by their first row. */
function getSortedGroups() {
  const [searchText, filter, flag, firstDate, lastDate, sortKey] = [
    "search",
    "filter",
    "flag",
    "first-date",
    "last-date",
    "sort",
  ].map((id) => findElement(`#${id}`).value);
  const getSortValue = (row) => sortKey === "need" ? computePriority(row) : row[sortKey];
  const compareValues = (a, b) =>
    (a === null) - (b === null) || (typeof a === "string" ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  const matchingRows = rows.filter((row) =>
    matchesState(row, filter) && (!flag || row.flags.includes(flag)) &&
    (!firstDate || row.date >= firstDate) && (!lastDate || (row.date && row.date <= lastDate)) &&
    [row.case, row.subject, row.date, row.state, row.remarks, ...row.flags].join(" ").toLowerCase()
      .includes(searchText.trim().toLowerCase())
  );
  return [
    ...Map.groupBy(matchingRows.sort((a, b) => compareValues(getSortValue(a), getSortValue(b))), (row) => row.subject)
      .values(),
  ];
}

function createRow(row) {
  const isFailed = row.state === "failed", formatNumber = (value, digits) => value?.toFixed(digits) ?? "\u2013";
  const thumbnail = createElement("img", {
    loading: "lazy",
    alt: "",
    src: `results/${encodeURIComponent(row.key)}/overlay.png`,
  });
  const createOptionalCell = (text) => createElement("td", { className: "optional" }, text);
  return createElement(
    "tr",
    { className: needsAttention(row) ? "doubtful" : "" },
    createElement("th", {}, isFailed ? row.case : createElement("a", { href: getCaseLink(row) }, row.case)),
    createElement(
      "td",
      {},
      isFailed ? "" : createElement("a", { href: getCaseLink(row), tabIndex: -1, ariaHidden: true }, thumbnail),
    ),
    createOptionalCell(row.date ?? ""),
    createElement("td", {}, formatNumber(row.total_volume_ml, 0)),
    createOptionalCell(row.mayo_class ?? "\u2013"),
    createOptionalCell(formatNumber(row.total_gfr_ml_min, 1)),
    createOptionalCell(formatNumber(row.confidence, 2)),
    createElement(
      "td",
      { className: "text" },
      createStateBadge(row.state),
      createElement("small", {}, ...formatProse(row.remarks)),
    ),
  );
}

function renderTable() {
  const groups = getSortedGroups(), table = findElement("#worklist table"), bodies = [];
  order = groups.flat();
  let rowCount = 0;
  for (const group of groups) {
    if (rowCount >= visibleRowLimit) break;
    const isSingleCase = group.length === 1 && group[0].subject === group[0].case;
    const growthLink = createElement(
      "a",
      { href: "results/index.html#growth", target: "_blank" },
      group[0].growth ?? "Growth",
    );
    const heading = createElement(
      "tr",
      { className: "subject" },
      createElement("th", { colSpan: 8 }, `Subject ${group[0].subject}`, group[0].has_other_visits ? growthLink : ""),
    );
    bodies.push(createElement("tbody", {}, ...isSingleCase ? [] : [heading], ...group.map(createRow)));
    rowCount += group.length;
  }
  table.replaceChildren(table.tHead, ...bodies);
  findElement("#more").hidden = rowCount === order.length;
  const matchText = order.length
    ? `${order.length} of ${rows.length} cases match.`
    : "No case matches. Clear the search or a filter.";
  findElement("#matches").textContent = order.length < rows.length ? matchText : "";
  findElement("#start").disabled = !order.some(needsDecision);
}

findElement("#filters").oninput = renderTable;
findElement("#more").onclick = () => {
  visibleRowLimit += 5 * PAGE_ROWS;
  renderTable();
};
findElement("#start").onclick = () => location.hash = getCaseLink(order.find(needsDecision));
findElement("#export").onclick = () =>
  requestJson("export", {}).then(
    (rowCountsByPath) =>
      showMessage(Object.entries(rowCountsByPath).map(([path, count]) => `${path} lists ${count}.`).join(" ")),
    (error) => showMessage(error.message),
  );
