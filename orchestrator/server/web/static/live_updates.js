// Polls the server for the current page, and updates each [data-live] region to match it.
//
// Nodes are patched in place, which preserves the focus, typed text, scroll positions and open
// panels. An element with [data-preserve] is managed by another script and is never patched.
// The attribute data-poll-interval-s of <body> sets the interval, and 0 disables polling.

const LOCAL_TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  year: "numeric",
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  timeZoneName: "short",
});

/** Display each <time> in `root` in the browser's time zone, with the UTC time as its tooltip. */
function localizeTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = LOCAL_TIME_FORMAT.format(new Date(time.dateTime));
  }
}

// A form without an id is identified by its API request, so that a focused Cancel button is never
// patched into a Rerun button.
const getNodeId = (node) => node.getAttribute?.("id") ?? node.dataset?.api;
const getMatchKey = (node) => getNodeId(node) ?? `${node.nodeName}.${node.getAttribute?.("class")}`;

/**
 * Return the node that corresponds to `newNode` among `startNode` and its later siblings, or null.
 * The search never skips a node whose id is in `retainedIds`, because skipped nodes are removed.
 */
function findMatchingNode(newNode, startNode, retainedIds) {
  for (let node = startNode; node; node = node.nextSibling) {
    if (getMatchKey(node) === getMatchKey(newNode)) return node;
    if (newNode.nodeType !== Node.ELEMENT_NODE || retainedIds.has(getNodeId(node))) break;
  }
  return null;
}

/** Change `oldNode` and its descendants in place so that they match `newNode`. */
function patchNode(oldNode, newNode) {
  if (oldNode.nodeType !== Node.ELEMENT_NODE) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
    return;
  }
  if (oldNode.matches("[data-preserve], output") || oldNode.isEqualNode(newNode)) return;
  for (const name of oldNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name) && name !== "open" && name !== "aria-busy") {
      oldNode.removeAttribute(name);
    }
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) oldNode.setAttribute(name, value);
  }
  const newChildren = [...newNode.childNodes];
  const retainedIds = new Set(newChildren.map(getNodeId).filter(Boolean));
  let nextOldChild = oldNode.firstChild;
  const removeChildrenBefore = (endNode) => {
    while (nextOldChild !== endNode) {
      const obsoleteChild = nextOldChild;
      nextOldChild = nextOldChild.nextSibling;
      obsoleteChild.remove();
    }
  };
  for (const newChild of newChildren) {
    const oldChild = findMatchingNode(newChild, nextOldChild, retainedIds);
    if (oldChild) {
      removeChildrenBefore(oldChild);
      nextOldChild = oldChild.nextSibling;
      patchNode(oldChild, newChild);
    } else {
      oldNode.insertBefore(newChild, nextOldChild);
    }
  }
  removeChildrenBefore(null);
}

function patchLiveRegions(html) {
  const newDocument = new DOMParser().parseFromString(html, "text/html");
  const focusedRegion = document.activeElement.closest("[data-live]");
  localizeTimes(newDocument);
  for (const region of document.querySelectorAll("[data-live]")) {
    const newRegion = newDocument.getElementById(region.id);
    if (newRegion) patchNode(region, newRegion);
  }
  document.body.dataset.pollIntervalS = newDocument.body.dataset.pollIntervalS;
  // If the focused control was removed, its region takes the focus. Otherwise the Tab key would
  // restart from the top of the page.
  if (focusedRegion && document.activeElement === document.body) {
    focusedRegion.tabIndex = -1;
    focusedRegion.focus({ preventScroll: true });
  }
}

let pollTimer, displayedHtml;
let latestRequestId = 0;

/** Fetch the current page, update its live regions and schedule the next poll. */
export async function refreshPage() {
  const requestId = ++latestRequestId;
  let html;
  let errorMessage = "";
  try {
    const response = await fetch(location.href);
    if (response.redirected) errorMessage = "Your session has ended. Reload the page to log in.";
    else if (response.ok) html = await response.text();
    else errorMessage = `This page may be out of date: the server responded with status ${response.status}.`;
  } catch {
    errorMessage = "This page may be out of date: the server cannot be reached.";
  }
  if (requestId !== latestRequestId) return;
  const notice = document.getElementById("refresh-error");
  if (notice.textContent !== errorMessage) notice.textContent = errorMessage;
  if (html && html !== displayedHtml) patchLiveRegions((displayedHtml = html));
  schedulePoll();
}

function schedulePoll() {
  clearTimeout(pollTimer);
  const intervalS = Number(document.body.dataset.pollIntervalS);
  if (intervalS) pollTimer = setTimeout(() => document.hidden || refreshPage(), 1000 * intervalS);
}

document.addEventListener("visibilitychange", () => {
  if (!document.hidden && Number(document.body.dataset.pollIntervalS)) refreshPage();
});
localizeTimes(document);
schedulePoll();
