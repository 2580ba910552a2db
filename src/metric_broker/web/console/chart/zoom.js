// Zooms and pans a chart by pointer and keyboard.

import { h } from '../../shared/dom.js';

/** @import { Chart } from './chart.js' */

/** @typedef {(left: number, right: number) => void} ZoomHandler takes fractions of the current range */

/** @type {{ key: string, sign: string, label: string, to: [number, number] }[]} */
export const ZOOM_ACTIONS = [
  { key: 'ArrowLeft', sign: '‹', label: 'Earlier', to: [-0.5, 0.5] },
  { key: '-', sign: '−', label: 'Zoom out', to: [-1, 2] },
  { key: '+', sign: '+', label: 'Zoom in', to: [1 / 3, 2 / 3] },
  { key: 'ArrowRight', sign: '›', label: 'Later', to: [0.5, 1.5] },
];

const MIN_DRAG_PIXELS = 6;

/**
 * @param {Chart} chart
 * @param {ZoomHandler} onZoom
 */
export function enableZoom(chart, onZoom) {
  chart.element.tabIndex = 0;
  chart.element.addEventListener('keydown', (event) => {
    const match = ZOOM_ACTIONS.find(({ key }) => key === (event.key === '=' ? '+' : event.key));
    if (!match || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    onZoom(...match.to);
  });
  chart.area.addEventListener('dblclick', () => onZoom(-1, 2));
  enableDragging(chart, onZoom);
}

/**
 * @param {Chart} chart
 * @param {ZoomHandler} onZoom
 */
function enableDragging(chart, onZoom) {
  const { area } = chart;
  const selection = h('div', { class: 'selection' });
  let start = 0;
  /** @type {(event: PointerEvent) => number[]} */
  const getBounds = (event) => [start, chart.getPointerFraction(event)].sort((a, b) => a - b);

  area.addEventListener('pointerdown', (event) => {
    if (event.button !== 0) return;
    start = chart.getPointerFraction(event);
    selection.style.width = '0';
    area.append(selection);
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener('pointermove', (event) => {
    const [left, right] = getBounds(event);
    Object.assign(selection.style, { left: `${left * 100}%`, width: `${(right - left) * 100}%` });
  });
  area.addEventListener('pointerup', (event) => {
    const [left, right] = getBounds(event);
    if (selection.isConnected && (right - left) * area.clientWidth >= MIN_DRAG_PIXELS) onZoom(left, right);
  });
  area.addEventListener('lostpointercapture', () => selection.remove());
}
