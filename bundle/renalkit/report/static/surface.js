// The kidneys' surface voxels, and their rendering in 3D.

import { SIDE_BITS } from "./stack.js";

// Width and height of the 3D rendering, in pixels.
const SURFACE_PIXELS = 150;

/** Return the mask's surface voxels, each as [x, y, z, side]. */
export function extractSurface({ strides, shape }, labels) {
  const [xStride, yStride, zStride] = strides, words = new Uint32Array(labels.buffer, 0, labels.length >> 2);
  const surface = [];
  for (let index = 0; index < labels.length; index++) {
    // Most labels are zero, so skip them one 32-bit word (four voxels) at a time.
    while (!(index & 3) && words[index >> 2] === 0) index += 4;
    const side = labels[index] & SIDE_BITS;
    const isInterior = side & labels[index - xStride] & labels[index + xStride] & labels[index - yStride] &
      labels[index + yStride] & labels[index - zStride] & labels[index + zStride];
    if (side && !isInterior) {
      surface.push([
        Math.floor(index / xStride) % shape[0],
        Math.floor(index / yStride) % shape[1],
        Math.floor(index / zStride) % shape[2],
        side,
      ]);
    }
  }
  return surface;
}

/** Return a voxel index midway between the kidneys' centroids, but through one kidney sagittally. */
export function findKidneyCentre({ shape }, surface) {
  const kidneys = [1, 2].map((side) => surface.filter((voxel) => voxel[3] === side)).filter((voxels) => voxels.length);
  return shape.map((count, axis) => {
    const means = kidneys.map((voxels) => voxels.reduce((sum, voxel) => sum + voxel[axis], 0) / voxels.length);
    return Math.round(!means.length ? (count - 1) / 2 : axis ? (means[0] + means.at(-1)) / 2 : means[0]);
  });
}

/** Return an anterior view of the kidneys, rotated about the longitudinal axis and shaded by the depth gradient. */
export function renderSurface({ shape, spacing, colours }, surface, angleRad) {
  const pixelsPerMm = SURFACE_PIXELS / Math.max(...shape.map((count, axis) => count * spacing[axis]));
  const [cos, sin] = [Math.cos(angleRad), Math.sin(angleRad)];
  const voxelPixels = spacing.map((spacingMm) => Math.ceil(spacingMm * pixelsPerMm));
  const pixels = new ImageData(SURFACE_PIXELS, SURFACE_PIXELS);
  const depths = new Float32Array(SURFACE_PIXELS ** 2).fill(Infinity), sides = new Uint8Array(depths.length);
  const splatWidth = Math.ceil(Math.abs(cos) * voxelPixels[0] + Math.abs(sin) * voxelPixels[1]);
  const axisCoordinates = shape.map((count, axis) =>
    Float32Array.from({ length: count }, (_, index) => (index - count / 2) * spacing[axis] * pixelsPerMm)
  );
  for (const voxel of surface) {
    const x = axisCoordinates[0][voxel[0]], y = axisCoordinates[1][voxel[1]], z = axisCoordinates[2][voxel[2]];
    const corner = Math.round(z + SURFACE_PIXELS / 2) * SURFACE_PIXELS +
      Math.round(cos * x + sin * y + SURFACE_PIXELS / 2);
    for (let offset = 0; offset < splatWidth * voxelPixels[2]; offset++) {
      const index = corner + Math.floor(offset / splatWidth) * SURFACE_PIXELS + offset % splatWidth;
      if (cos * y - sin * x < depths[index]) [depths[index], sides[index]] = [cos * y - sin * x, voxel[3]];
    }
  }
  sides.forEach((side, index) => {
    if (!side) return;
    const slopes = [2, 2 * SURFACE_PIXELS].map((offset) =>
      Math.min(Math.abs(depths[index + offset] - depths[index - offset]) / 4 || 0, 3)
    );
    const brightness = 1 / Math.hypot(1, ...slopes);
    pixels.data.set([...colours.sides[side].map((value) => value * brightness), 255], 4 * index);
  });
  const image = new OffscreenCanvas(SURFACE_PIXELS, SURFACE_PIXELS);
  image.getContext("2d").putImageData(pixels, 0, 0);
  return image;
}
