// Redirect #before=<directory> and #after=<directory>, the links in a report, to the adjacent case in this index.

const [direction, directoryName] = location.hash.slice(1).split("=").map(decodeURIComponent);
const links = [...document.querySelectorAll("a[data-folder]")];
const index = links.findIndex((link) => link.dataset.folder === directoryName);
const adjacentLink = index >= 0 && links[index + (direction === "after" ? 1 : -1)];
if (adjacentLink) location.replace(adjacentLink.href);
