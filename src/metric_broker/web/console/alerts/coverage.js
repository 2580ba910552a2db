// Says why a list of alerts may be incomplete, so that an empty one is never mistaken for "nothing is firing".

import { formatQuantity } from '../values.js';

/** @import { RuleInfo } from '../../client/index.js' */

/**
 * @param {{ next: string | null, hidden_rule_count: number }} page the first one of the alerts
 * @param {RuleInfo[]} rules the visible ones
 * @returns {string} empty if the list is complete
 */
export function describeMissingAlerts({ next, hidden_rule_count: hiddenCount }, rules) {
  const failingCount = rules.filter(({ kind, health }) => kind === 'alert' && health === 'error').length;
  const reasons = [
    hiddenCount > 0 && `This key may not see ${formatQuantity(hiddenCount, 'rule')}, whose alerts are missing.`,
    failingCount > 0 && `${formatQuantity(failingCount, 'rule')} cannot run, so alerts may be missing.`,
    next !== null && 'There are more alerts than were loaded.',
  ];
  return reasons.filter(Boolean).join(' ');
}
