// The tool bar and its options: the selected tool, the structure that it edits, the brush size and the side.

import { findElement } from "./common.js";

const ADD_COLOUR = "#0f08";
const ERASE_COLOUR = "#f0f8";
// Each tool's `shape` of stroke and CSS `colour`, the action of its right button, and whether it edits any structure.
const TOOLS = {
  look: {},
  outline: { shape: "lasso", colour: "#ff0" },
  add: { shape: "brush", colour: ADD_COLOUR, eraseAction: "remove" },
  remove: { shape: "brush", colour: ERASE_COLOUR },
  paint: { shape: "brush", colour: ADD_COLOUR, eraseAction: "erase", takesStructure: true },
  erase: { shape: "brush", colour: ERASE_COLOUR, takesStructure: true },
  fill: { shape: "polygon", colour: ADD_COLOUR, eraseAction: "cut", takesStructure: true },
  clear: { shape: "click", colour: ERASE_COLOUR },
  aorta: { shape: "brush", colour: "#f008", eraseAction: "erase" },
};
export const STRUCTURE_LABELS = {
  kidney: "Kidney",
  cyst: "Cysts",
  mass: "Solid mass",
  pelvis: "Pelvis",
  liver: "Liver",
};
// Factor by which the keys [ and ] change the brush size.
const BRUSH_STEP_FACTOR = 1.2;

export class ToolBar {
  #viewer;
  #submitAction;
  #name = "look";

  /** `submitAction(action, details)` must return a promise that resolves once the result is displayed. */
  constructor(viewer, submitAction) {
    [this.#viewer, this.#submitAction] = [viewer, submitAction];
    for (const button of document.querySelectorAll("[data-tool]")) {
      button.onclick = () => this.selectTool(button.dataset.tool);
    }
    for (const id of ["#structure", "#brush", "#side"]) findElement(id).oninput = () => this.selectTool(this.#name);
    findElement("#interpolate").onclick = () => submitAction("interpolate");
    findElement("#islands").onclick = () => submitAction("islands");
    this.selectTool("look");
  }

  /** Select the tool that changes nothing, so that no tool, structure or side persists to the next patient. */
  reset() {
    findElement("#structure").selectedIndex = findElement("#side").selectedIndex = 0;
    this.selectTool("look");
  }

  /** Offer the tools and structures that the displayed case has. */
  showStructures(structures) {
    const names = Object.keys(STRUCTURE_LABELS).filter((name) => structures.includes(name));
    const menu = findElement("#structure");
    if (names.join() !== [...menu.options].map((option) => option.value).join()) {
      menu.replaceChildren(...names.map((name) => new Option(STRUCTURE_LABELS[name], name)));
      this.selectTool(this.#name);
    }
    findElement("[data-tool=aorta]").hidden = !structures.includes("aorta");
  }

  stepBrushSize(direction) {
    const slider = findElement("#brush"), sizeMm = slider.valueAsNumber * BRUSH_STEP_FACTOR ** direction;
    slider.value = direction > 0 ? Math.ceil(sizeMm) : Math.floor(sizeMm);
    this.selectTool(this.#name);
  }

  selectTool(name) {
    const { shape, colour, eraseAction, takesStructure } = TOOLS[this.#name = name];
    for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = button.dataset.tool === name;
    findElement("#tool-name").textContent = findElement(`[data-tool=${name}]`).ariaLabel;
    const [structureMenu, sideMenu, slider] = ["#structure", "#side", "#brush"].map(findElement);
    const structure = name === "aorta" ? name : takesStructure ? structureMenu.value : "kidney";
    structureMenu.hidden = !takesStructure;
    sideMenu.hidden = !shape || shape === "click" || !["kidney", "cyst", "mass"].includes(structure);
    slider.parentElement.hidden = shape !== "brush";
    findElement("#brush-size").value = `${slider.value} mm`;
    const radiusMm = slider.valueAsNumber / 2, side = +sideMenu.value || null;
    const onStrokeEnd = (plane, pathMm, isErasing) => {
      if (name === "clear") this.selectTool("look");
      const details = { plane, path_mm: pathMm, radius_mm: radiusMm, side, structure };
      return this.#submitAction(isErasing ? eraseAction : name, details);
    };
    this.#viewer.pen = shape && { shape, colour, eraseColour: eraseAction && ERASE_COLOUR, radiusMm, onStrokeEnd };
  }
}
