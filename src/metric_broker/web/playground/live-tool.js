// Publishes and subscribes in a sandbox, on one connection that opens on demand.

import { dtypeOf, encodeFrame, encodeJsonFrame, OP_LAYOUTS, pointsOf } from '../client/index.js';
import { createButton, createForm, Notice, createSegmentedControl, createTable } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { createClient } from '../shared/sign-in.js';
import { RawFrameEditor } from './raw-frame-editor.js';
import { listInvalidFrames } from './invalid-frames.js';
import { formatValueText } from './notation.js';
import { OpFields } from './op-editor.js';
import { createCard } from './panels.js';
import { SandboxCard } from './sandbox-card.js';
import { FrameLog } from './frame-log.js';
import { getCurrentGroup, setGroup, toLiveTool } from './shared-state.js';

/** @import { MetricApi, MetricBrokerSocket, OpInput, StateChange } from '../client/index.js' */
/** @import { Sandbox } from './sandbox-api.js' */
/** @import { Frame } from './shared-state.js' */

const REFRESH_DELAY_MS = 250;
const CLIENT_OPS = OP_LAYOUTS.filter(({ from }) => from === 'client');

export function createLiveTool() {
  return new LiveTool().element;
}

class LiveTool {
  /** @type {'bytes' | 'json'} */
  #encoding = 'bytes';
  /** @type {MetricApi | undefined} */
  #api;
  /** @type {MetricBrokerSocket | undefined} */
  #socket;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #refreshTimer;
  #sandboxCard = new SandboxCard((sandbox) => this.#setSandbox(sandbox));
  #rawFrameEditor = new RawFrameEditor((frame) => this.#send(frame));
  #frameLog = new FrameLog();
  #op = new OpFields(CLIENT_OPS);
  #notice = new Notice();
  #state = h('span', { class: 'badge', role: 'status' }, 'closed');
  #disconnect = createButton('Disconnect', () => this.#socket?.close(), { class: 'small', disabled: true });
  #stored = h('div');
  #encodings = createSegmentedControl('Encoding', ['bytes', 'json'], this.#encoding, (selected) =>
    this.#setEncoding(selected),
  );
  #tools = h('div', { class: 'columns even live', hidden: true });

  constructor() {
    const subscribe = () => this.#sendOp({ op: 'sub-group', group: this.#group, ack: true });
    const actions = h(
      'div',
      { class: 'row' },
      h('button', { class: 'primary' }, 'Send'),
      createButton('Subscribe to my Group', () => this.#notice.run(subscribe)),
    );
    const send = () => this.#sendOp(this.#op.read());
    const opForm = createForm({ class: 'stack' }, this.#notice, send, this.#op.element, actions);
    const clear = createButton('Clear', () => this.#frameLog.clear(), { class: 'small' });
    setChildren(
      this.#tools,
      createCard('Send an op', this.#encodings, opForm, this.#notice.element),
      createCard('Traffic', [this.#state, this.#disconnect, clear], this.#frameLog.element),
      this.#rawFrameEditor.element,
      createCard('Stored: the last point of each series', null, this.#stored),
    );
    this.element = h('div', { class: 'stack' }, this.#sandboxCard.element, this.#tools);
    toLiveTool.receive = (frame) => this.#loadFrame(frame);
    this.#sandboxCard.start();
  }

  get #group() {
    return this.#sandboxCard.sandbox?.group ?? getCurrentGroup();
  }

  /** @param {Sandbox | undefined} sandbox */
  #setSandbox(sandbox) {
    this.#socket?.close();
    this.#api = sandbox && createClient({ domain: sandbox.domain, credential: sandbox.token }).metricBroker;
    this.#tools.hidden = !sandbox;
    if (!sandbox) return;
    this.#rawFrameEditor.replaceGroup(getCurrentGroup(), sandbox.group);
    setGroup(sandbox.group);
    this.#op.group = sandbox.group;
    this.#frameLog.clear();
    this.#rawFrameEditor.setInvalidFrames(listInvalidFrames(this.#encoding, sandbox.group));
    this.#notice.run(() => this.#showStored());
  }

  /** @param {string} encoding */
  #setEncoding(encoding) {
    this.#encoding = encoding === 'json' ? 'json' : 'bytes';
    this.#socket?.close();
    this.#rawFrameEditor.setInvalidFrames(listInvalidFrames(this.#encoding, this.#group));
  }

  /** @param {Frame} frame */
  #loadFrame(frame) {
    this.#encodings.querySelector('input')?.click(); // it comes in bytes, which is the first choice
    this.#rawFrameEditor.show(frame);
  }

  /** @param {OpInput} op */
  #sendOp(op) {
    return this.#send(this.#encoding === 'bytes' ? encodeFrame([op]) : encodeJsonFrame([op]));
  }

  /** @param {Frame} frame */
  async #send(frame) {
    if (!this.#api) return;
    if (!this.#socket || this.#socket.state === 'closed') this.#socket = this.#connect(this.#api);
    const socket = this.#socket;
    await socket.ready;
    socket.sendFrame(frame);
  }

  /** @param {MetricApi} api */
  #connect(api) {
    // With `reconnect: false` the client sends ops unmodified, and the close code stays visible.
    const socket = api.connect({ encoding: this.#encoding, reconnect: false });
    socket.onState((change) => this.#showState(change));
    socket.onFrame((event) => {
      this.#frameLog.addFrame(event);
      this.#scheduleRefresh();
    });
    this.#showState({ state: socket.state });
    return socket;
  }

  /** @param {StateChange} change */
  #showState({ state, error }) {
    this.#state.className = `badge ${state === 'open' ? 'ok' : error ? 'error' : ''}`;
    setChildren(this.#state, error?.closeCode ? `closed: ${error.closeCode}` : state);
    this.#disconnect.disabled = state === 'closed';
    if (state === 'open') this.#frameLog.addNote(`Connected to …/metric/connect/${this.#encoding}`, 'info');
    if (state !== 'closed') return;
    this.#frameLog.addNote(error?.message ?? 'Disconnected, which ends all subscriptions', error ? 'error' : 'info');
    this.#scheduleRefresh();
  }

  #scheduleRefresh() {
    this.#refreshTimer ??= setTimeout(async () => {
      this.#refreshTimer = undefined;
      await this.#sandboxCard.refresh();
      await this.#showStored().catch((error) => this.#notice.showError(error));
    }, REFRESH_DELAY_MS);
  }

  async #showStored() {
    if (!this.#api) return;
    const rows = [...pointsOf(await this.#api.snapshot())].map(({ address, x, y }) => {
      const dtype = dtypeOf(address.slice(5));
      const cells = [
        address,
        formatValueText(dtype.y, /** @type {number | bigint} */ (y)),
        formatValueText(dtype.x, x),
      ];
      return h(
        'tr',
        { class: 'mono' },
        cells.map((text) => h('td', {}, text)),
      );
    });
    const emptyMessage = h('p', { class: 'muted' }, 'Nothing yet. A pub is stored even if nobody subscribes.');
    setChildren(this.#stored, rows.length ? createTable('Stored points', ['Address', 'y', 'x'], rows) : emptyMessage);
  }
}
