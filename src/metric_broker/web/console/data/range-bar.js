// Shows and sets the Data page's range. Text that is being typed is never overwritten by a refresh.

import { createButton, createForm, createInput } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { ZOOM_ACTIONS } from '../chart/zoom.js';
import { formatX, parseX } from '../values.js';
import { createRange, FULL_RANGE, toRangeView } from './view.js';

/** @import { Notice } from '../../shared/components.js' */
/** @import { XRange } from '../chart/range.js' */
/** @import { ZoomHandler } from '../chart/zoom.js' */
/** @import { View } from './view.js' */

const PRESETS = ['15m', '1h', '6h', '24h', '7d', '30d', 'All'];

export class RangeBar {
  #fromInput = createInput({ 'aria-label': 'From', class: 'x', required: true });
  #untilInput = createInput({ 'aria-label': 'Until', class: 'x', required: true });
  #applyButton = h('button', {}, 'Apply');
  /** @type {Set<EventTarget | null>} the inputs whose text is not applied yet */
  #editedInputs = new Set();
  #presetButtons;
  #isFromTyped = false;
  #isTime = true;

  /**
   * @param {(changes: View) => void} onChange
   * @param {ZoomHandler} onZoom
   * @param {Notice} notice
   */
  constructor(onChange, onZoom, notice) {
    this.#presetButtons = PRESETS.map((name) =>
      createButton(name, () => onChange({ ...FULL_RANGE, last: name === 'All' ? undefined : name }), {
        class: 'quiet',
      }),
    );
    const zoomButtons = ZOOM_ACTIONS.map(({ sign, label, to }) =>
      createButton(sign, () => onZoom(...to), { 'aria-label': label, title: label }),
    );
    const bounds = [this.#fromInput, h('span', { class: 'muted' }, 'to'), this.#untilInput, this.#applyButton];
    const form = createForm({ class: 'row push' }, notice, () => onChange(this.read()), bounds);
    form.addEventListener('input', ({ target }) => {
      this.#editedInputs.add(target);
      this.#applyButton.className = 'primary';
    });
    this.element = h(
      'div',
      { class: 'row range-bar' },
      h('div', { class: 'presets' }, this.#presetButtons),
      form,
      h('div', { class: 'joined' }, zoomButtons),
    );
  }

  get isEdited() {
    return this.#editedInputs.size > 0;
  }

  /** @returns {View} the range in the inputs */
  read() {
    const range = createRange(
      parseX(this.#fromInput.value, 'From', this.#isTime),
      parseX(this.#untilInput.value, 'Until', this.#isTime),
    );
    return toRangeView(range, { isZoomed: !this.#isFromTyped && !this.#editedInputs.has(this.#fromInput) });
  }

  /** Lets the next `show` overwrite the inputs. */
  discardEdits() {
    this.#editedInputs.clear();
    this.#applyButton.className = '';
  }

  /**
   * @param {View} view
   * @param {XRange} range
   * @param {{ isRefresh: boolean }} options
   */
  show(view, range, { isRefresh }) {
    this.#isTime = typeof range.from === 'bigint';
    this.#isFromTyped = Boolean(view.from && !view.zoomed);
    const hasFocus = document.activeElement === this.#fromInput || document.activeElement === this.#untilInput;
    if (!this.isEdited && !(isRefresh && hasFocus)) {
      this.#fromInput.value = formatX(range.from);
      this.#untilInput.value = formatX(range.until);
    }
    const isExpression = view.kind === 'expr';
    const activePreset = view.from ? undefined : (view.last ?? (isExpression ? '1h' : 'All'));
    for (const button of this.#presetButtons) {
      button.ariaPressed = String(button.textContent === activePreset);
      button.hidden = button.textContent === 'All' ? isExpression : !this.#isTime;
    }
  }
}
