// State shared by the tools: the Group in the URL path, and the values that one tool passes to another.

import { formatGroup } from '../client/index.js';
import { Listeners } from '../client/listeners.js';

/** @typedef {string | Uint8Array} Frame */

const PATH = '/playground/metric/';
const groupInPath = /^[0-9a-f]{4}$/i.exec(location.pathname.slice(PATH.length))?.[0];

/** The Group in the initial URL, if any. */
export const linkedGroup = groupInPath?.toUpperCase();
let group = linkedGroup ?? '000C';

/** @type {Listeners<{ from: string, to: string }>} */
export const groupChanges = new Listeners();

export function getCurrentGroup() {
  return group;
}

/** @param {string | number} selectedGroup */
export function setGroup(selectedGroup) {
  const from = group;
  group = formatGroup(selectedGroup);
  history.replaceState(null, '', PATH + group + location.hash);
  groupChanges.emit({ from, to: group });
}

/**
 * Passes an item to a tool and navigates to it.
 * @template Item
 */
class ToolInput {
  /** @type {(item: Item) => void} set by the tool */
  receive = () => {};

  /** @param {string} tool */
  constructor(tool) {
    this.tool = tool;
  }

  /** @param {Item} item */
  open(item) {
    this.receive(item);
    location.hash = this.tool;
  }
}

/** @type {ToolInput<string>} takes the name of a type */
export const toValueTool = new ToolInput('value');
/** @type {ToolInput<Frame>} */
export const toFrameTool = new ToolInput('frame');
/** @type {ToolInput<Frame>} */
export const toLiveTool = new ToolInput('live');
