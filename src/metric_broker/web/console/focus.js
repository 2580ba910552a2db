// Preserves keyboard focus when a part of the page is rendered again.

import { setChildren } from '../shared/dom.js';

/** @import { Child } from '../shared/dom.js' */

/** @param {Element} control */
function getControlIdentity(control) {
  return `${control.tagName} ${control.ariaLabel ?? control.getAttribute('value') ?? control.textContent}`;
}

/** @returns {() => void} restores the focus to the same control, or to its replacement */
export function saveFocus() {
  const focused = document.activeElement;
  return () => {
    if (!(focused instanceof HTMLElement) || focused === document.activeElement) return;
    const controls = /** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll('button, input, select, td a'));
    const successor = focused.isConnected
      ? focused
      : [...controls].find((control) => getControlIdentity(control) === getControlIdentity(focused));
    successor?.focus({ preventScroll: true });
  };
}

/**
 * @param {Element} parent
 * @param {Child[]} children
 */
export function setChildrenKeepingFocus(parent, ...children) {
  const restoreFocus = saveFocus();
  setChildren(parent, ...children);
  restoreFocus();
}
