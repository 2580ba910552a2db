// Builds elements. A string always becomes a text node, so nothing that a user wrote is ever parsed as HTML.

/** @typedef {Node | string | number | bigint | false | null | undefined} Leaf `false` and nullish are left out */
/** @typedef {Leaf | readonly (Leaf | readonly Leaf[])[]} Child */

/**
 * `h('button', { class: 'primary', disabled: false, onclick: save }, 'Save')`.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} [attributes] a function is a listener; `false` and nullish are left out
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    else if (isPresent(value)) element.setAttribute(name, value === true ? '' : String(value));
  }
  return setChildren(element, ...children);
}

/**
 * Replaces an element's children.
 * @template {Element} Parent
 * @param {Parent} parent
 * @param {Child[]} children
 * @returns {Parent}
 */
export function setChildren(parent, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(2).filter(isPresent)) {
    fragment.append(child instanceof Node ? child : String(child));
  }
  parent.replaceChildren(fragment);
  return parent;
}

/**
 * Sets an element's text only if it differs, which keeps a selection in it and avoids a layout.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {unknown} value */
function isPresent(value) {
  return value !== false && value !== null && value !== undefined;
}
