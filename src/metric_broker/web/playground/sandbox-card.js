// The form that opens a sandbox, and then the sandbox's Group and remaining quota.

import { createButton, createField, createForm, createInput, Notice } from '../shared/components.js';
import { setChildren, h } from '../shared/dom.js';
import { loadSignIn } from '../shared/sign-in.js';
import { formatQuantity } from './notation.js';
import { fetchTerms, openSandbox, refreshSandbox, loadSandbox } from './sandbox-api.js';
import { linkedGroup } from './shared-state.js';

/** @import { Sandbox, Terms } from './sandbox-api.js' */

export class SandboxCard {
  #notice = new Notice();
  #content = h('div', { class: 'sandbox', tabindex: -1 });
  element = h('div', { class: 'card stack padded' }, this.#content, this.#notice.element);
  /** @type {Sandbox | undefined} */
  sandbox;
  #onChange;

  /** @param {(sandbox: Sandbox | undefined) => void} onChange called when a sandbox begins or ends */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Restores the stored sandbox, unless it has expired. */
  start() {
    return this.#notice.run(async () => {
      const stored = loadSandbox();
      await this.#setSandbox(stored && (await refreshSandbox(stored)));
    });
  }

  refresh() {
    return this.#notice.run(async () => {
      const before = this.sandbox;
      const current = before && (await refreshSandbox(before));
      if (!before || this.sandbox !== before) return;
      if (current) return this.#showSandbox(current);
      await this.#setSandbox(undefined);
      this.#notice.show('Your sandbox has ended, and its points are gone.', 'info');
    });
  }

  /** @param {Sandbox | undefined} sandbox */
  async #setSandbox(sandbox) {
    this.sandbox = sandbox;
    this.#onChange(sandbox);
    if (sandbox) this.#showSandbox(sandbox);
    else this.#showOpenForm(await fetchTerms());
  }

  /** @param {Sandbox} sandbox */
  #showSandbox({ domain, group, expires_at, points_left }) {
    const end = new Date(expires_at).toLocaleString(undefined, { weekday: 'long', hour: 'numeric', minute: 'numeric' });
    const releaseSandbox = () => this.#notice.run(() => this.#setSandbox(undefined));
    const line = h(
      'div',
      { class: 'row' },
      h('h2', {}, 'Your sandbox is Group ', h('span', { class: 'tone-group' }, group)),
      h('span', { class: 'muted' }, `in the Domain ${domain}. It is wiped on ${end}.`),
      h(
        'span',
        { class: `badge push ${points_left ? '' : 'warning'}` },
        `${formatQuantity(points_left, 'point')} left`,
      ),
      createButton('Get another', releaseSandbox, { class: 'small', hidden: points_left > 0 }),
    );
    setChildren(this.#content, line);
  }

  /** @param {Terms} terms */
  #showOpenForm(terms) {
    const signIn = loadSignIn();
    const key = createInput({ type: 'password', required: !signIn, class: 'mono long' });
    const hint = signIn
      ? `Leave it empty to use your sign-in to ${signIn.domain}.`
      : 'Any of this broker will do, such as the one in admin.key. It is not kept.';
    const open = async () => {
      const credential = terms.public ? undefined : key.value.trim() || loadSignIn()?.credential;
      await this.#setSandbox(await openSandbox(credential, linkedGroup));
      this.#content.focus(); // the button that had the focus is gone
    };
    const openForm = createForm(
      { class: 'empty sandbox-form' },
      this.#notice,
      open,
      h('h3', {}, 'Get a Group of your own'),
      h(
        'p',
        {},
        `A sandbox is apart from all real data. It takes ${formatQuantity(terms.points, 'point')}, `,
        `and is wiped after ${formatQuantity(terms.seconds / 3600, 'hour')}.`,
      ),
      !terms.public && createField('Key or token', key, hint),
      h('button', { class: 'primary' }, 'Open a sandbox'),
    );
    setChildren(this.#content, openForm);
  }
}
