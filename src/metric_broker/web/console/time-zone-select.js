// The time zone of a page: the URL's `tz`, else the one last selected on this device, else the browser's.

import { createSelect } from '../shared/components.js';
import { h } from '../shared/dom.js';
import { buildPageUrl, getPagePath, getPageQuery, navigate } from './navigation.js';
import { BROWSER_ZONE, getTimeZone, setTimeZone } from './time.js';

const ZONE_ITEM = 'metric-broker.time-zone';

/** @returns {string | undefined} a warning, if the URL names an unknown zone */
export function applyPageTimeZone() {
  const { tz } = getPageQuery();
  if (tz && setTimeZone(tz)) return undefined;
  if (!setTimeZone(localStorage.getItem(ZONE_ITEM) ?? BROWSER_ZONE)) setTimeZone('UTC');
  return tz && `The link's time zone "${tz}" is unknown, so times are in ${getTimeZone()}.`;
}

export function createTimeZoneSelect() {
  const select = createSelect([...new Set([BROWSER_ZONE, 'UTC', getTimeZone()])], getTimeZone(), {
    'aria-label': 'Time zone',
  });
  // Laying out 400 options would delay the first chart, so they are added when the select is first used.
  const allZones = select.appendChild(h('optgroup', { label: 'All zones' }));
  const listAllZones = () =>
    allZones.hasChildNodes() ||
    allZones.append(...Intl.supportedValuesOf('timeZone').map((name) => h('option', {}, name)));
  for (const type of ['focus', 'pointerdown']) select.addEventListener(type, listAllZones);
  select.addEventListener('change', () => {
    if (select.value === BROWSER_ZONE) localStorage.removeItem(ZONE_ITEM);
    else localStorage.setItem(ZONE_ITEM, select.value);
    navigate(buildPageUrl(getPagePath().join('/'), { ...getPageQuery(), tz: select.value }));
  });
  return select;
}
