// Decoding and geometry of an image stack that renalkit.report.viewer_data encoded.

export const PLANE_NAMES = ["Sagittal", "Coronal", "Axial"];
// For each plane, the stack axes that are horizontal and vertical on the screen.
export const SCREEN_AXES = [[1, 2], [0, 2], [0, 1]];
// Bit mask of the side in a packed label byte.
export const SIDE_BITS = 3;

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

async function inflateBase64(base64Text) {
  const bytes = Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

export async function decodeLayers(layers) {
  const [labels, map] = await Promise.all([inflateBase64(layers.labels), layers.map && inflateBase64(layers.map)]);
  return { labels, map, legend: layers.legend };
}

/** Return the stack with its JPEG sheets decoded to `grey`, and the stride and spacing (mm) of each axis. */
export async function decodeStack({ sheets, ...stack }) {
  const size = stack.shape.reduce((product, count) => product * count), strides = [];
  stack.order.reduce((stride, axis) => strides[axis] = stride / stack.shape[axis], size);
  const images = sheets.map((sheet) => Object.assign(new Image(), { src: `data:image/jpeg;base64,${sheet}` }));
  await Promise.all(images.map((image) => image.decode()));
  const grey = new Uint8Array(size * stack.frames.length);
  let writeIndex = 0;
  for (const image of images) {
    const context = new OffscreenCanvas(image.width, image.height).getContext("2d", { willReadFrequently: true });
    context.drawImage(image, 0, 0);
    const { data } = context.getImageData(0, 0, image.width, image.height);
    for (let offset = 0; offset < data.length; offset += 4) grey[writeIndex++] = data[offset];
  }
  const spacing = [0, 1, 2].map((axis) => Math.hypot(...stack.affine.slice(0, 3).map((row) => row[axis])));
  return { ...stack, grey, size, strides, spacing };
}

/** Convert a voxel index of `stack` to RAS millimetres. */
export function toWorldMm(stack, point) {
  return stack.affine.slice(0, 3).map((row) => point.reduce((sum, index, axis) => sum + row[axis] * index, row[3]));
}

/** Convert RAS millimetres to a fractional voxel index of `stack`. */
export function toVoxelIndex(stack, pointMm) {
  const columns = [0, 1, 2, 3].flatMap((column) => stack.affine.map((row) => row[column]));
  const { x, y, z } = new DOMMatrix(columns).inverse().transformPoint(new DOMPoint(...pointMm));
  return [x, y, z];
}

export const toNearestVoxel = (stack, point) =>
  point.map((index, axis) => clamp(Math.round(index), 0, stack.shape[axis] - 1));

/** Return the scan's approximate value at the integer `voxel` of one frame. */
export function getVoxelValue(stack, frame, voxel) {
  return stack
    .values[stack.grey[voxel.reduce((sum, index, axis) => sum + index * stack.strides[axis], frame * stack.size)]];
}
