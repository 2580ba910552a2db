// Sends any frame without validation, to show the broker's reaction.

import { encodeValue, explainFrame, formatBytes, parseBytes, parseGroup } from '../client/index.js';
import { createField, createForm, Notice, createSelect } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { createCard } from './panels.js';

/** @import { InvalidFrame } from './invalid-frames.js' */
/** @import { Frame } from './shared-state.js' */

const MAX_EDITABLE_BYTES = 30_000;

export class RawFrameEditor {
  #notice = new Notice();
  #text = h('textarea', { class: 'mono', rows: 2, spellcheck: 'false', placeholder: '01 00 06 0C 00' });
  #type = createSelect([['binary', 'binary, as hex'], 'text'], 'binary');
  #closingExamples = h('div', { class: 'row' });
  #rejectedExamples = h('div', { class: 'row' });
  #send;

  /** @param {(frame: Frame) => Promise<void>} send */
  constructor(send) {
    this.#send = send;
    const controls = h(
      'div',
      { class: 'row fields' },
      createField('Frame type', this.#type),
      h('button', { class: 'push' }, 'Send the frame'),
    );
    this.element = createCard(
      'Send a frame by hand',
      null,
      createForm(
        { class: 'stack' },
        this.#notice,
        () => send(this.#read()),
        createField('Frame', this.#text),
        controls,
      ),
      this.#notice.element,
      h('h3', {}, 'Invalid frames that close the connection'),
      this.#closingExamples,
      h('h3', {}, 'Invalid frames that get an error'),
      this.#rejectedExamples,
    );
  }

  /** @param {readonly InvalidFrame[]} invalidFrames */
  setInvalidFrames(invalidFrames) {
    setChildren(this.#closingExamples);
    setChildren(this.#rejectedExamples);
    for (const { label, outcome, frame } of invalidFrames) {
      const sendExample = () => {
        if (frame.length <= MAX_EDITABLE_BYTES) this.show(frame);
        return this.#notice.run(() => this.#send(frame));
      };
      const result = h('small', {}, `→ ${outcome}`);
      const exampleButton = h('button', { type: 'button', class: 'small', onclick: sendExample }, `${label} `, result);
      (Number(outcome) ? this.#closingExamples : this.#rejectedExamples).append(exampleButton);
    }
  }

  /** @param {Frame} frame */
  show(frame) {
    this.#type.value = typeof frame === 'string' ? 'text' : 'binary';
    this.#text.value = typeof frame === 'string' ? frame : formatBytes(frame);
  }

  /**
   * Moves the ops of the binary frame being edited from one Group to another.
   * @param {string} oldGroup
   * @param {string} newGroup
   */
  replaceGroup(oldGroup, newGroup) {
    if (this.#type.value !== 'binary' || !/^(\s*[0-9a-f]{2})+\s*$/i.test(this.#text.value)) return;
    const frame = parseBytes(this.#text.value);
    for (const { field, offset, value } of explainFrame(frame).spans) {
      if (field === 'group' && value === parseGroup(oldGroup))
        frame.set(encodeValue('u16', parseGroup(newGroup)), offset);
    }
    this.show(frame);
  }

  #read() {
    return this.#type.value === 'text' ? this.#text.value : parseBytes(this.#text.value);
  }
}
