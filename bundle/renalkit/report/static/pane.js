// One canvas of the viewer: the mapping between its pixels and a slice's voxels, and what is drawn over the slice.

import { renderSlice } from "./slice.js";
import { PLANE_NAMES, SCREEN_AXES } from "./stack.js";

// For each plane, the orientation letters at its left and right edges.
const ORIENTATION_LABELS = ["AP", "RL", "RL"];
// Distance of text from the pane's edge, in CSS pixels.
const TEXT_MARGIN_PIXELS = 8;
// Radius of the gap at the centre of the crosshair, in CSS pixels.
const CROSSHAIR_GAP_PIXELS = 10;
// Radius of a polygon's vertex markers, in CSS pixels.
const VERTEX_PIXELS = 3;

export class Pane {
  #rendered = {};

  constructor(canvas) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
  }

  /** Clear the canvas, and set its units to CSS pixels. */
  clear() {
    const { canvas, context } = this;
    this.size = [canvas.clientWidth, canvas.clientHeight];
    const [width, height] = this.size.map((pixels) => Math.round(pixels * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
  }

  /** Return the CSS pixels per mm at which the whole slice fits. */
  computeFitScale({ shape, spacing }, plane) {
    const size = [this.canvas.clientWidth, this.canvas.clientHeight];
    return Math.min(...SCREEN_AXES[plane].map((axis, index) => size[index] / (shape[axis] * spacing[axis])));
  }

  /** Draw a slice with the voxel index `centre` in the middle. `style` is that of `renderSlice`, with `smooth`. */
  drawSlice(stack, layers, style, centre, zoom) {
    this.clear();
    Object.assign(this, { stack, plane: style.plane, pixelsPerMm: zoom * this.computeFitScale(stack, style.plane) });
    const axes = SCREEN_AXES[style.plane], key = JSON.stringify(style), { context } = this;
    this.scales = axes.map((axis) => this.pixelsPerMm * stack.spacing[axis]);
    this.corner = axes.map((axis, index) => this.size[index] / 2 - (centre[axis] + 0.5) * this.scales[index]);
    // A moving pointer redraws the pane, and must not render the slice again.
    if (this.#rendered.key !== key || this.#rendered.layers !== layers) {
      this.#rendered = { key, layers, ...renderSlice(stack, layers, style) };
    }
    const { image, contours } = this.#rendered;
    context.imageSmoothingEnabled = style.smooth;
    context.drawImage(image, ...this.corner, image.width * this.scales[0], image.height * this.scales[1]);
    contours.forEach((contour, side) => {
      const path = new Path2D();
      path.addPath(contour, new DOMMatrix([this.scales[0], 0, 0, this.scales[1], ...this.corner]));
      this.#strokePath(path, `rgb(${stack.colours.sides[side]})`, 1.5);
    });
  }

  toPixels(point) {
    return SCREEN_AXES[this.plane].map((axis, index) => this.corner[index] + (point[axis] + 0.5) * this.scales[index]);
  }

  /** Return the fractional voxel index under a mouse event, on the slice through `cursor`. */
  toPoint(event, cursor) {
    const point = [...cursor], { left, top } = this.canvas.getBoundingClientRect();
    [event.clientX - left, event.clientY - top].forEach((pixels, index) => {
      point[SCREEN_AXES[this.plane][index]] = (pixels - this.corner[index]) / this.scales[index] - 0.5;
    });
    return point;
  }

  drawCrosshair(point) {
    const [x, y] = this.toPixels(point), [width, height] = this.size, gap = CROSSHAIR_GAP_PIXELS;
    const path = `M0 ${y}H${x - gap}M${x + gap} ${y}H${width}M${x} 0V${y - gap}M${x} ${y + gap}V${height}`;
    this.#strokePath(new Path2D(path), "#7fe3c0aa", 1);
  }

  /** Draw the line in which the slice of `plane` through `point` meets this one. */
  drawIntersection(plane, point) {
    const [x, y] = this.toPixels(point), isVertical = plane === SCREEN_AXES[this.plane][0];
    this.#strokePath(new Path2D(isVertical ? `M${x} 0v${this.size[1]}` : `M0 ${y}h${this.size[0]}`), "#fff7", 1);
  }

  /** Draw a stroke. A polygon's last edge ends at `pointer`, if that is given. */
  drawStroke({ pen, points, isErasing }, pointer) {
    const isPolygon = pen.shape === "polygon", colour = isErasing ? pen.eraseColour : pen.colour;
    const vertices = [...points, ...isPolygon && pointer ? [pointer] : []].map((point) => this.toPixels(point));
    const width = pen.shape === "brush" ? 2 * pen.radiusMm * this.pixelsPerMm : 0;
    // A canvas omits a path of no length, such as a single click.
    this.#strokePath(new Path2D(`M${vertices[0]}l0.01 0L${vertices.join(" ")}`), colour, Math.max(width, 2));
    for (const point of isPolygon ? points : []) this.drawCircle(point, VERTEX_PIXELS / this.pixelsPerMm);
  }

  drawCircle(point, radiusMm) {
    const path = new Path2D();
    path.arc(...this.toPixels(point), radiusMm * this.pixelsPerMm, 0, 2 * Math.PI);
    this.#strokePath(path, "#000a", 3);
    this.#strokePath(path, "#fff", 1);
  }

  /** Draw the slice's number with any `caption`, and the orientation letters. */
  drawLabels(sliceIndex, caption) {
    const { context, plane, size: [width, height] } = this, { first, step, count } = this.stack.numbers[plane];
    const title = `${PLANE_NAMES[plane]} ${Math.round(first + step * sliceIndex)} of ${count}`;
    this.canvas.ariaLabel = title;
    Object.assign(context, { font: "13px system-ui", fillStyle: "#fff", shadowColor: "#000", shadowBlur: 3 });
    context.textBaseline = "top";
    context.fillText(caption ?? title, TEXT_MARGIN_PIXELS, TEXT_MARGIN_PIXELS, width - 2 * TEXT_MARGIN_PIXELS);
    context.fillText(ORIENTATION_LABELS[plane][0], TEXT_MARGIN_PIXELS, height / 2);
    context.textAlign = "right";
    context.fillText(ORIENTATION_LABELS[plane][1], width - TEXT_MARGIN_PIXELS, height / 2);
  }

  #strokePath(path, strokeStyle, lineWidth) {
    Object.assign(this.context, { strokeStyle, lineWidth, lineCap: "round", lineJoin: "round" }).stroke(path);
  }
}
