// The viewer's mouse, pen and keyboard input.

import { SCREEN_AXES, toNearestVoxel } from "./stack.js";

// Accumulated wheel delta that advances one slice, in pixels. Heuristic.
const WHEEL_STEP_PIXELS = 40;
// Horizontal drag that rotates the 3D surface by one radian, in pixels. Heuristic.
const ROTATION_DRAG_PIXELS = 60;
// Vertical drag that shifts the window level by one window width, in pixels. Heuristic.
const LEVEL_DRAG_PIXELS = 300;
// Horizontal drag that scales the window width by a factor of e, in pixels. Heuristic.
const WIDTH_DRAG_PIXELS = 200;
// Distance from a polygon's first or last vertex within which a click closes it, in pixels. Heuristic.
const CLOSING_DISTANCE_PIXELS = 6;
const KEY_ZOOM_FACTOR = 1.25;
const WHEEL_ZOOM_FACTOR = 1.1;
const PAGE_SLICES = 5;
const RIGHT_BUTTON = 2;
const MIDDLE_BUTTON = 1;
// The [horizontal, vertical] direction of each arrow key.
const ARROW_STEPS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

/** Return whether a key event belongs to a text field, a menu or a dialog, and is therefore no shortcut. */
export const isTyping = ({ target }) =>
  target.matches("[type=text], [type=number], [type=search], select") ||
  Boolean(document.querySelector("dialog[open]"));

export function addGestureListeners(viewer) {
  for (const [paneIndex, pane] of viewer.panes.entries()) addPaneListeners(viewer, pane, paneIndex);
  addPaneListeners(viewer, viewer.comparedPane, 0);
  addDragListener(viewer, viewer.surfacePane.canvas, () => (event) => {
    viewer.angleRad += event.movementX / ROTATION_DRAG_PIXELS;
  });
  addEventListener("keydown", (event) => {
    if (isTyping(event) || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!viewer.stack || !viewer.root.offsetWidth || !handleKey(viewer, event)) return;
    event.preventDefault();
    viewer.drawPanes();
  });
  for (const button of viewer.root.querySelectorAll("button[value]")) {
    button.onclick = () => {
      if (viewer.stack) getPageShortcuts(viewer)[button.value]();
      viewer.drawPanes();
    };
  }
}

/** Return the handlers of the keys that apply wherever the focus is. */
function getPageShortcuts(viewer) {
  const toggles = { h: "contour", p: "parts", g: "map", f: "fill", c: "crosshair", s: "smooth" };
  return {
    "+": () => viewer.zoomBy(KEY_ZOOM_FACTOR),
    "=": () => viewer.zoomBy(KEY_ZOOM_FACTOR),
    "-": () => viewer.zoomBy(1 / KEY_ZOOM_FACTOR),
    "0": () => viewer.resetView(),
    v: () => viewer.showPlanes([...viewer.planes.slice(1), viewer.planes[0]]),
    ...Object.fromEntries(Object.entries(toggles).map(([key, name]) => [key, () => viewer.controls[name].click()])),
  };
}

/** Apply a key, and return whether it has a handler. Keys that scroll a page apply only if a pane has the focus. */
function handleKey(viewer, event) {
  const key = event.key.toLowerCase(), [plane] = viewer.planes, step = ARROW_STEPS[key];
  let handlers = getPageShortcuts(viewer);
  if (viewer.stroke) {
    handlers = { escape: () => viewer.cancelStroke() };
    if (viewer.stroke.pen.shape === "polygon") {
      handlers.enter = () => viewer.finishStroke();
      handlers.backspace = () => viewer.stroke.points.length > 1 ? viewer.stroke.points.pop() : viewer.cancelStroke();
    }
  } else if (event.target === viewer.surfacePane.canvas && step) {
    handlers[key] = () => viewer.angleRad += step[0] * Math.PI / 12;
  } else if (event.target.matches("canvas")) {
    handlers.pageup = () => viewer.stepCursor(plane, -PAGE_SLICES);
    handlers.pagedown = () => viewer.stepCursor(plane, PAGE_SLICES);
    if (step && event.shiftKey) handlers[key] = () => viewer.moveCrosshair(step);
    else if (step) handlers[key] = () => step[1] ? viewer.stepCursor(plane, step[1]) : viewer.stepFrame(step[0]);
    if (["brush", "click"].includes(viewer.pen?.shape)) {
      handlers.enter = () => {
        viewer.startStroke(viewer.cursor, false);
        viewer.finishStroke();
      };
    }
  }
  handlers[key]?.();
  return key in handlers;
}

function addPaneListeners(viewer, pane, paneIndex) {
  const { canvas } = pane, isMainPane = pane === viewer.panes[0];
  let wheelDelta = 0;
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (!viewer.stack) return;
    viewer.focus();
    wheelDelta += event.deltaMode ? Math.sign(event.deltaY) * WHEEL_STEP_PIXELS : event.deltaY;
    if (event.ctrlKey) viewer.zoomBy(event.deltaY < 0 ? WHEEL_ZOOM_FACTOR : 1 / WHEEL_ZOOM_FACTOR);
    else if (Math.abs(wheelDelta) < WHEEL_STEP_PIXELS || viewer.stroke) return;
    else viewer.stepCursor(viewer.planes[paneIndex], Math.sign(wheelDelta));
    wheelDelta = 0;
    viewer.drawPanes();
  }, { passive: false });
  if (paneIndex) {
    canvas.ondblclick = () => {
      viewer.showPlanes(viewer.planes.with(0, viewer.planes[paneIndex]).with(paneIndex, viewer.planes[0]));
      viewer.drawPanes();
    };
  } else {
    for (const type of ["pointermove", "pointerleave"]) {
      canvas.addEventListener(type, (event) => {
        if (!viewer.stack) return;
        viewer.pointer = type === "pointermove" ? pane.toPoint(event, viewer.cursor) : null;
        if (!event.buttons) viewer.drawPanes();
      });
    }
  }
  addDragListener(viewer, canvas, (downEvent) => {
    const getPoint = (event) => pane.toPoint(event, viewer.cursor), isRightButton = downEvent.button === RIGHT_BUTTON;
    const pen = isMainPane && !downEvent.altKey ? viewer.pen : null;
    viewer.focus();
    if (downEvent.button === MIDDLE_BUTTON || downEvent.shiftKey) {
      return (event) => panBy(viewer, [event.movementX, event.movementY]);
    }
    if (pen && (!isRightButton || pen.eraseColour)) return startDrawing(viewer, pane, downEvent);
    if (isRightButton || downEvent.altKey) {
      return (event) => {
        viewer.level += event.movementY * viewer.width / LEVEL_DRAG_PIXELS;
        viewer.width *= Math.exp(event.movementX / WIDTH_DRAG_PIXELS);
      };
    }
    viewer.cancelStroke();
    return (event) => viewer.cursor = toNearestVoxel(viewer.stack, getPoint(event));
  });
}

/** Begin a stroke, or add a vertex to the open polygon, and return the handler of the drag's events. */
function startDrawing(viewer, pane, downEvent) {
  const point = pane.toPoint(downEvent, viewer.cursor);
  if (!viewer.stroke) viewer.startStroke(point, downEvent.button === RIGHT_BUTTON);
  else {
    const { points } = viewer.stroke, [x, y] = pane.toPixels(point);
    const isNear = ([vertexX, vertexY]) => Math.hypot(vertexX - x, vertexY - y) < CLOSING_DISTANCE_PIXELS;
    if ([points[0], points.at(-1)].map((vertex) => pane.toPixels(vertex)).some(isNear)) viewer.finishStroke();
    else points.push(point);
  }
  const { stroke } = viewer;
  return (event) => {
    // Escape, or a change of tool, cancels a stroke while its button is still down.
    if (!stroke || stroke !== viewer.stroke || stroke.pen.shape === "polygon") return;
    if (event.type === "pointercancel") viewer.cancelStroke();
    else if (event.type === "pointerup") viewer.finishStroke();
    else if (stroke.pen.shape !== "click") stroke.points.push(pane.toPoint(event, viewer.cursor));
  };
}

function panBy(viewer, movementPixels) {
  SCREEN_AXES[viewer.planes[0]].forEach((axis, index) => {
    viewer.centre[axis] -= movementPixels[index] / viewer.panes[0].scales[index];
  });
}

/** Call `startDrag` when a button is pressed, and the function that it returns for every event until the release. */
function addDragListener(viewer, canvas, startDrag) {
  canvas.onpointerdown = (downEvent) => {
    if (!viewer.stack) return;
    canvas.setPointerCapture(downEvent.pointerId);
    const handleEvent = startDrag(downEvent);
    canvas.onpointermove = canvas.onpointerup = canvas.onpointercancel = (event) => {
      if (["pointerup", "pointercancel"].includes(event.type)) {
        canvas.onpointermove = canvas.onpointerup = canvas.onpointercancel = null;
      }
      if (viewer.stack) handleEvent(event);
      viewer.drawPanes();
    };
    canvas.onpointermove(downEvent);
  };
}
