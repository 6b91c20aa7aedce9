// Rendering of one slice of a stack with its label layers.

import { clamp, SCREEN_AXES, SIDE_BITS } from "./stack.js";

// Bit offset of the part in a packed label byte.
const PART_SHIFT = 2;
// Bit mask of the part, after a right shift by PART_SHIFT.
const PART_BITS = 7;
// Bit that marks the aorta.
const AORTA_BIT = 32;
// Bit offset of the organ, which fills the rest of the byte.
const ORGAN_SHIFT = 6;
// Opacity of the aorta tint, from 0 to 1. Heuristic.
const AORTA_OPACITY = 0.7;

/** Return the [colour, opacity] that tints a voxel with the packed `label`. The colour is falsy for no tint. */
function getTint(label, colours, { showParts, fill, opacity }) {
  if (label & AORTA_BIT) return [colours.aorta, AORTA_OPACITY];
  const partColour = colours.parts[label >> PART_SHIFT & PART_BITS] ?? colours.organs[label >> ORGAN_SHIFT];
  return [(showParts && partColour) || (fill && colours.sides[label & SIDE_BITS]), opacity];
}

function getMapColour(stops, level) {
  const position = (level - 1) / 254.01 * (stops.length - 1), lowerIndex = Math.floor(position);
  return stops[lowerIndex].map((value, channel) =>
    value + (position - lowerIndex) * (stops[lowerIndex + 1][channel] - value)
  );
}

/**
 * Return a slice as a canvas with one pixel per voxel, and each side's contour along the voxel edges.
 *
 * `style` has the slice's `plane`, `sliceIndex` and `frame`, the window's `level` and `width`, the `opacity` of tints,
 * and the flags `showLabels`, `showParts`, `showMap` and `fill`.
 */
export function renderSlice(stack, { labels, map }, style) {
  const { shape, strides, grey, size, values, colours } = stack, { plane, showLabels, showMap } = style;
  const [columns, rows] = SCREEN_AXES[plane].map((axis) => shape[axis]);
  const [columnStride, rowStride] = SCREEN_AXES[plane].map((axis) => strides[axis]);
  const greyLookup = values.map((value) => clamp(255 * (0.5 + (value - style.level) / style.width), 0, 255));
  const tints = Array.from({ length: 256 }, (_, label) => getTint(label, colours, style));
  const pixels = new ImageData(columns, rows), contours = new Map([[1, new Path2D()], [2, new Path2D()]]);
  for (let row = 0, pixelOffset = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++, pixelOffset += 4) {
      const index = style.sliceIndex * strides[plane] + row * rowStride + column * columnStride;
      const greyLevel = greyLookup[grey[style.frame * size + index]], label = showLabels ? labels[index] : 0;
      const side = label & SIDE_BITS;
      const tint = side && showMap && map?.[index] ? [getMapColour(colours.map, map[index]), 1] : tints[label];
      for (let channel = 0; channel < 3; channel++) {
        pixels.data[pixelOffset + channel] = tint[0] ? greyLevel + tint[1] * (tint[0][channel] - greyLevel) : greyLevel;
      }
      pixels.data[pixelOffset + 3] = 255;
      if (!side) continue;
      const addContourEdge = (hasNeighbour, neighbourOffset, x, y, width, height) => {
        if (hasNeighbour && (labels[index + neighbourOffset] & SIDE_BITS) === side) return;
        contours.get(side).moveTo(column + x, row + y);
        contours.get(side).lineTo(column + x + width, row + y + height);
      };
      addContourEdge(column > 0, -columnStride, 0, 0, 0, 1);
      addContourEdge(column < columns - 1, columnStride, 1, 0, 0, 1);
      addContourEdge(row > 0, -rowStride, 0, 0, 1, 0);
      addContourEdge(row < rows - 1, rowStride, 0, 1, 1, 0);
    }
  }
  const image = new OffscreenCanvas(columns, rows);
  image.getContext("2d").putImageData(pixels, 0, 0);
  return { image, contours };
}
