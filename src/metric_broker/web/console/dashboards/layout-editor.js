// Moves and resizes tiles by pointer and keyboard. A tile's position is its index in the list.

import { createButton } from '../../shared/components.js';
import { h, setText } from '../../shared/dom.js';
import { MAX_TILE_SIZE } from './document.js';

/** @import { Tile } from '../../client/index.js' */
/** @import { TileView } from './tile-view.js' */

/** @type {Record<string, [dx: number, dy: number]>} */
const ARROW_KEYS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** @param {number} size */
const clampSize = (size) => Math.min(Math.max(Math.round(size), 1), MAX_TILE_SIZE);

/**
 * Calls `onMove` until the pointer that went down is released.
 * @param {PointerEvent} downEvent
 * @param {HTMLElement} element marked while it is dragged
 * @param {(event: PointerEvent) => void} onMove
 */
function trackDrag(downEvent, element, onMove) {
  if (downEvent.button !== 0) return;
  const drag = new AbortController();
  element.classList.add('dragging');
  drag.signal.onabort = () => element.classList.remove('dragging');
  addEventListener('pointermove', onMove, { signal: drag.signal });
  for (const type of ['pointerup', 'pointercancel'])
    addEventListener(type, () => drag.abort(), { signal: drag.signal });
}

export class LayoutEditor {
  #tiles;
  #views;
  /** Announces each change to screen readers. */
  element = h('span', { class: 'visually-hidden', role: 'status' });

  /**
   * @param {Tile[]} tiles changed in place
   * @param {Map<Tile, TileView>} views
   */
  constructor(tiles, views) {
    this.#tiles = tiles;
    this.#views = views;
  }

  /**
   * Adds the handles to a tile.
   * @param {Tile} tile
   * @param {TileView} view
   */
  attach(tile, view) {
    const { element } = view;
    const moveHandle = createButton('⠿', () => {}, {
      class: 'quiet small handle',
      'aria-label': `Move ${element.ariaLabel}`,
      title: 'Drag, or use the arrow keys',
    });
    const resizeHandle = createButton('', () => {}, {
      class: 'resize-handle',
      'aria-label': `Resize ${element.ariaLabel}`,
      title: 'Drag, or use the arrow keys',
    });
    /** @type {(handle: HTMLElement, onArrow: (dx: number, dy: number) => void) => void} */
    const onArrowKey = (handle, onArrow) =>
      handle.addEventListener('keydown', (event) => {
        if (!ARROW_KEYS[event.key]) return;
        event.preventDefault();
        onArrow(...ARROW_KEYS[event.key]);
      });
    onArrowKey(moveHandle, (dx, dy) => this.#move(tile, view, this.#tiles.indexOf(tile) + dx + dy));
    onArrowKey(resizeHandle, (dx, dy) => this.#resize(tile, view, tile.width + dx, tile.height + dy));

    moveHandle.addEventListener('pointerdown', (downEvent) => {
      /** @type {Tile | undefined} */
      let lastTarget;
      trackDrag(downEvent, element, ({ clientX, clientY }) => {
        const hovered = document.elementFromPoint(clientX, clientY)?.closest('.tile');
        const target = this.#tiles.find((other) => this.#views.get(other)?.element === hovered);
        // A larger tile may still be under the pointer after the swap, and must not swap back.
        if (target && target !== lastTarget) this.#move(tile, view, this.#tiles.indexOf(target));
        lastTarget = target ?? lastTarget;
      });
    });
    resizeHandle.addEventListener('pointerdown', (downEvent) => {
      const { width, height } = tile;
      const [columnPixels, rowPixels] = [element.offsetWidth / width, element.offsetHeight / height];
      trackDrag(downEvent, element, ({ pageX, pageY }) =>
        this.#resize(
          tile,
          view,
          width + (pageX - downEvent.pageX) / columnPixels,
          height + (pageY - downEvent.pageY) / rowPixels,
        ),
      );
    });
    view.header.prepend(moveHandle);
    element.append(resizeHandle);
  }

  /**
   * @param {Tile} tile
   * @param {TileView} view
   * @param {number} index
   */
  #move(tile, view, index) {
    if (index < 0 || index >= this.#tiles.length) return;
    this.#tiles.splice(index, 0, ...this.#tiles.splice(this.#tiles.indexOf(tile), 1));
    // The others move around this tile, which would lose the focus and the touch if it were reinserted.
    const elements = this.#tiles.flatMap((other) => this.#views.get(other)?.element ?? []);
    view.element.before(...elements.slice(0, index));
    view.element.after(...elements.slice(index + 1));
    setText(this.element, `Position ${index + 1} of ${this.#tiles.length}`);
  }

  /**
   * @param {Tile} tile
   * @param {TileView} view
   * @param {number} width
   * @param {number} height
   */
  #resize(tile, view, width, height) {
    view.setSize(Object.assign(tile, { width: clampSize(width), height: clampSize(height) }));
    setText(this.element, `${tile.width} columns by ${tile.height} rows`);
  }
}
