// The state of the viewer, which displays a stack in three planes and as a 3D surface, and its controls.

import { addGestureListeners } from "./gestures.js";
import { Pane } from "./pane.js";
import { clamp, decodeLayers, getVoxelValue, SCREEN_AXES, toNearestVoxel, toVoxelIndex, toWorldMm } from "./stack.js";
import { extractSurface, findKidneyCentre, renderSurface } from "./surface.js";

// Maximum zoom factor of the main pane. Heuristic.
const MAX_ZOOM = 24;
// The [level, width] of each window preset for CT, in HU.
const CT_WINDOWS_HU = { "Soft tissue": [40, 400], "Unenhanced": [30, 200], "Enhanced kidney": [130, 500] };
// The factor on the default window's width of each preset for other modalities.
const WINDOW_FACTORS = { "Brighter": 0.5, "Darker": 1.6 };

/** Round an intensity for display, to a precision that suits the window `width`. */
const formatIntensity = (value, width) => +value.toFixed(clamp(Math.ceil(2 - Math.log10(width)), 0, 20));

export class Viewer {
  /** The unfinished stroke: {pen, plane, sliceIndex, points, isErasing}. */
  stroke = null;
  /** The fractional voxel index under the pointer, while that is over the main pane. */
  pointer = null;
  angleRad = 0;
  #pen = null;
  /** Finished strokes, which stay visible until their result is displayed. */
  #pendingStrokes = new Set();
  #comparison = null;
  #surfaceView = {};

  constructor(root) {
    this.root = root;
    this.panes = [...root.querySelectorAll("canvas.plane")].map((canvas) => new Pane(canvas));
    this.comparedPane = new Pane(root.querySelector("canvas.compared"));
    this.surfacePane = new Pane(root.querySelector("canvas.solid"));
    this.controls = Object.fromEntries([...root.querySelectorAll("[name]")].map((control) => [control.name, control]));
    root.addEventListener("input", ({ target }) => this.stack && this.#applyControl(target));
    addGestureListeners(this);
    new ResizeObserver(() => this.drawPanes()).observe(this.panes[0].canvas);
  }

  /**
   * The drawing tool, or null: {shape, colour, eraseColour, radiusMm, onStrokeEnd(plane, pointsMm, isErasing)}.
   *
   * `shape` is "brush", "lasso", "polygon" or "click". With an `eraseColour`, the right button erases. Setting the pen
   * cancels an unfinished stroke.
   */
  get pen() {
    return this.#pen;
  }

  set pen(pen) {
    this.#pen = pen;
    this.cancelStroke();
    this.drawPanes();
  }

  /** Display `stack`. If another is displayed, it must be of the same scan, and the slice, zoom and window are kept. */
  async showStack(stack, encodedLayers) {
    const layers = await decodeLayers(encodedLayers), previous = this.stack;
    Object.assign(this, { stack, pointer: null });
    this.#pendingStrokes.clear();
    this.#setLayers(layers);
    this.#setComparison(null);
    if (previous) {
      const convert = (point) => toVoxelIndex(stack, toWorldMm(previous, point)), [pane] = this.panes;
      this.zoom *= pane.computeFitScale(previous, this.planes[0]) / pane.computeFitScale(stack, this.planes[0]);
      Object.assign(this, { cursor: toNearestVoxel(stack, convert(this.cursor)), centre: convert(this.centre) });
      this.frame = Math.min(this.frame, stack.frames.length - 1);
      const { stroke } = this;
      if (stroke) Object.assign(stroke, { points: stroke.points.map(convert), sliceIndex: this.cursor[stroke.plane] });
    } else {
      Object.assign(this, { frame: stack.first_frame, planes: [...stack.order] });
      this.cursor = findKidneyCentre(stack, this.surface);
      this.resetView();
    }
    const { frame, preset, resolution } = this.controls;
    frame.max = stack.frames.length - 1;
    frame.parentElement.hidden = stack.frames.length === 1;
    preset.replaceChildren(...["Preset", ...Object.keys(this.#getWindows())].map((name) => new Option(name)));
    resolution.value = stack.downsampling > 1 ? `Shown at 1/${stack.downsampling} resolution` : "";
    this.drawPanes();
    this.root.dataset.ready = "yes";
  }

  /** Remove the stack, and show the contours again for the next one. */
  clearPanes() {
    Object.assign(this, { stack: null, stroke: null });
    const { contour, parts, opacity } = this.controls;
    contour.checked = parts.checked = true;
    if (!opacity.valueAsNumber) opacity.value = opacity.defaultValue;
    this.#setComparison(null);
    for (const pane of [...this.panes, this.surfacePane]) pane.clear();
  }

  async updateLayers(layers) {
    this.#setLayers(await decodeLayers(layers));
    this.drawPanes();
  }

  /** Display another visit, which is on the same grid, beside the main pane. Null removes it. */
  async showComparison(visit) {
    this.#setComparison(visit && { ...visit, layers: await decodeLayers(visit.layers) });
    this.drawPanes();
  }

  focus() {
    this.panes[0].canvas.focus({ preventScroll: true });
  }

  resetView() {
    [this.level, this.width] = this.#getWindows().Default;
    Object.assign(this, { zoom: 1, centre: this.#getStackCentre() });
  }

  /** Set the plane of each pane, the main one first. */
  showPlanes(planes) {
    Object.assign(this, { planes, pointer: null, stroke: null });
    this.centre = this.zoom > 1 ? [...this.cursor] : this.#getStackCentre();
  }

  stepCursor(axis, voxelCount) {
    this.cursor[axis] = clamp(this.cursor[axis] + voxelCount, 0, this.stack.shape[axis] - 1);
  }

  stepFrame(frameCount) {
    this.frame = clamp(this.frame + frameCount, 0, this.stack.frames.length - 1);
  }

  /** Show the crosshair, and move it by [horizontal, vertical] voxels. A zoomed view follows it. */
  moveCrosshair(voxelCounts) {
    this.controls.crosshair.checked = true;
    SCREEN_AXES[this.planes[0]].forEach((axis, index) => this.stepCursor(axis, voxelCounts[index]));
    if (this.zoom > 1) this.centre = [...this.cursor];
  }

  /** Multiply the zoom by `factor`. The point under the pointer, or else the pane's centre, stays where it is. */
  zoomBy(factor) {
    const zoom = clamp(this.zoom * factor, 1, Math.max(MAX_ZOOM, this.zoom)), anchor = this.pointer ?? this.centre;
    for (const axis of SCREEN_AXES[this.planes[0]]) {
      this.centre[axis] = anchor[axis] + (this.centre[axis] - anchor[axis]) * this.zoom / zoom;
    }
    this.zoom = zoom;
  }

  startStroke(point, isErasing) {
    const [plane] = this.planes;
    this.stroke = { pen: this.pen, plane, sliceIndex: this.cursor[plane], points: [[...point]], isErasing };
  }

  cancelStroke() {
    this.stroke = null;
  }

  async finishStroke() {
    const { stroke } = this;
    this.stroke = null;
    this.#pendingStrokes.add(stroke);
    const pointsMm = stroke.points.map((point) => toWorldMm(this.stack, point));
    await stroke.pen.onStrokeEnd(stroke.plane, pointsMm, stroke.isErasing);
    this.#pendingStrokes.delete(stroke);
    this.drawPanes();
  }

  drawPanes() {
    if (!this.stack) return;
    const { stack, cursor, controls, pen, pointer, planes: [mainPlane], panes: [mainPane] } = this;
    this.#updateControls();
    const style = {
      frame: this.frame,
      level: this.level,
      width: this.width,
      opacity: controls.opacity.valueAsNumber,
      showLabels: controls.contour.checked,
      showParts: controls.parts.checked,
      showMap: controls.map.checked,
      fill: controls.fill.checked,
      smooth: controls.smooth.checked,
    };
    this.panes.forEach((pane, paneIndex) => {
      const plane = this.planes[paneIndex], view = paneIndex ? [this.#getStackCentre(), 1] : [this.centre, this.zoom];
      pane.drawSlice(stack, this.layers, { ...style, plane, sliceIndex: cursor[plane] }, ...view);
      if (controls.crosshair.checked) pane.drawCrosshair(cursor);
      else if (paneIndex) pane.drawIntersection(mainPlane, cursor);
    });
    for (const stroke of [...this.#pendingStrokes, this.stroke]) {
      if (stroke?.plane !== mainPlane || stroke.sliceIndex !== cursor[mainPlane]) continue;
      mainPane.drawStroke(stroke, stroke === this.stroke && pointer);
    }
    if (pointer && pen?.shape === "brush") mainPane.drawCircle(pointer, pen.radiusMm);
    this.panes.forEach((pane, paneIndex) => pane.drawLabels(cursor[this.planes[paneIndex]]));
    if (this.#comparison) this.#drawComparison({ ...style, plane: mainPlane, sliceIndex: cursor[mainPlane] });
    this.#drawSurface();
  }

  #drawComparison(style) {
    const { stack, layers, caption } = this.#comparison, pane = this.comparedPane;
    // MRI intensities have no fixed scale, so the window is carried over relative to each scan's default.
    const [[low, high], [otherLow, otherHigh]] = [this.stack.window, stack.window];
    const gain = (otherHigh - otherLow) / (high - low);
    const window = { frame: 0, level: otherLow + gain * (this.level - low), width: gain * this.width };
    pane.drawSlice(stack, layers, { ...style, ...window }, this.centre, this.zoom);
    if (this.controls.crosshair.checked) pane.drawCrosshair(this.cursor);
    if (this.pointer) pane.drawCircle(this.pointer, 3 / pane.pixelsPerMm);
    pane.drawLabels(style.sliceIndex, caption);
    pane.canvas.ariaLabel = caption;
  }

  #drawSurface() {
    const { surface, angleRad, surfacePane: pane } = this;
    if (this.#surfaceView.surface !== surface || this.#surfaceView.angleRad !== angleRad) {
      this.#surfaceView = { surface, angleRad, image: renderSurface(this.stack, surface, angleRad) };
    }
    pane.clear();
    const [width, height] = pane.size, size = Math.min(width, 1.3 * height);
    pane.context.drawImage(this.#surfaceView.image, (width - size) / 2, (height - size) / 2, size, size);
  }

  #getStackCentre() {
    return this.stack.shape.map((count) => (count - 1) / 2);
  }

  /** Return the [level, width] of each preset, by name. */
  #getWindows() {
    const [low, high] = this.stack.window;
    const scaleWindow = (factor) => [low + factor * (high - low) / 2, factor * (high - low)];
    const scaled = Object.fromEntries(
      Object.entries(WINDOW_FACTORS).map(([name, factor]) => [name, scaleWindow(factor)]),
    );
    return { Default: scaleWindow(1), ...this.stack.unit === "HU" ? CT_WINDOWS_HU : scaled };
  }

  #setComparison(comparison) {
    this.#comparison = comparison;
    this.comparedPane.canvas.hidden = !comparison;
    this.root.classList.toggle("comparing", Boolean(comparison));
  }

  #setLayers(layers) {
    Object.assign(this, { layers, surface: extractSurface(this.stack, layers.labels) });
    this.controls.map.parentElement.hidden = !layers.map;
    this.root.querySelector(".legend").replaceChildren(...layers.legend.map(([name, colour]) => {
      const item = Object.assign(document.createElement("li"), { textContent: name });
      item.style.setProperty("--swatch", `rgb(${colour})`);
      return item;
    }));
  }

  #applyControl({ name, value, valueAsNumber }) {
    if (name === "preset") [this.level, this.width] = this.#getWindows()[value] ?? [this.level, this.width];
    else if (name === "slice") this.cursor[this.planes[0]] = valueAsNumber;
    else if (name === "width") this.width = valueAsNumber > 0 ? valueAsNumber : this.width;
    else if (["frame", "level"].includes(name) && Number.isFinite(valueAsNumber)) this[name] = valueAsNumber;
    if (name === "slice") this.cancelStroke();
    this.drawPanes();
  }

  #updateControls() {
    const { controls, stack, planes: [plane] } = this, { number, since_s: sinceBolusS } = stack.frames[this.frame];
    Object.assign(controls.slice, { max: stack.shape[plane] - 1, value: this.cursor[plane] });
    controls.frame.value = this.frame;
    controls.time.value = number + (sinceBolusS === null ? "" : `, ${Math.round(sinceBolusS)} s`);
    for (const name of ["level", "width"]) {
      if (document.activeElement !== controls[name]) controls[name].value = formatIntensity(this[name], this.width);
    }
    if (document.activeElement !== controls.preset) controls.preset.selectedIndex = 0;
    const voxel = toNearestVoxel(stack, (this.pointer ?? this.cursor).with(plane, this.cursor[plane]));
    controls.intensity.value = `\u2248 ${
      formatIntensity(getVoxelValue(stack, this.frame, voxel), this.width)
    } ${stack.unit}`;
  }
}
