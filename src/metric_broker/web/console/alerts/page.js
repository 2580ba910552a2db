// The Alerts page: what is firing, the rules, their channels, and the history of transitions.

import { parseTime } from '../../client/index.js';
import { createButton, createEmptyState, createSelect, Notice } from '../../shared/components.js';
import { h, setChildren, setText } from '../../shared/dom.js';
import {
  createActionsCell,
  createActionsHeading,
  createNumberHeading,
  createPageHeading,
  createPlaceholder,
  createRowButton,
} from '../page-components.js';
import { PolledTable, startPolling } from '../polled-table.js';
import { describeAlertLabels } from '../series.js';
import { formatAge, formatZonedSecond, getCurrentTime } from '../time.js';
import { formatCount, formatRounded } from '../values.js';
import { describeMissingAlerts } from './coverage.js';
import { deleteRule, editRule, muteRule } from './rule-dialogs.js';

/** @import { Alert, AlertIdentity, Channel, RuleInfo } from '../../client/index.js' */
/** @import { PageContext } from '../navigation.js' */

const DESCRIPTION = 'Rules watch series for a condition or for silence, and notify their channels.';
const POLL_INTERVAL_MS = 3000;
const MAX_LISTED_ALERTS = 500;
const HISTORY_PAGE_SIZE = 50;
/** @type {Record<string, string>} */
const SEVERITIES = { firing: 'error', pending: 'warning', resolved: 'ok', ok: 'ok', error: 'error' };

/** @param {PageContext} context */
export function showAlertsPage(context) {
  new AlertsPage(context).render();
}

/** @param {string} state */
function createBadge(state) {
  return h('span', { class: `badge ${SEVERITIES[state] ?? ''}` }, state);
}

class AlertsPage {
  #context;
  #notice = new Notice();
  #pollNotice = new Notice();
  #ruleSelect = createSelect([['', 'All rules']], '', { 'aria-label': 'History of' });
  /** @type {string[]} the cursors of the history's older pages that were opened */
  #historyPages = [];
  /** @type {string | null} */
  #nextHistoryPage = null;
  #newerButton = createButton('Newer', () => this.#showHistoryPage(this.#historyPages.slice(0, -1)), {
    class: 'small',
  });
  #olderButton = createButton(
    'Older',
    () => this.#showHistoryPage([...this.#historyPages, this.#nextHistoryPage ?? '']),
    { class: 'small' },
  );
  /** @type {Map<string, RuleInfo>} */
  #rules = new Map();
  #noAlerts = createEmptyState('Nothing is firing');
  #alertTable = new PolledTable(
    'Active alerts',
    ['State', 'Rule', 'Series', createNumberHeading('Value'), 'Since', createActionsHeading()],
    this.#noAlerts,
  );
  #ruleTable = new PolledTable(
    'Rules',
    ['Name', 'Expression', 'Notifies', 'Health', createActionsHeading()],
    createEmptyState('No rules yet'),
  );
  #channelTable = new PolledTable(
    'Channels',
    ['Name', 'Health', 'Last delivery', createNumberHeading('Waiting')],
    createEmptyState('No channels', 'The operator adds one with ', h('code', {}, 'metric-broker channel add'), '.'),
  );
  #historyTable = new PolledTable(
    'History',
    ['Time', 'State', 'Rule', 'Series', createNumberHeading('Value')],
    createEmptyState('No transitions'),
    [this.#ruleSelect, this.#newerButton, this.#olderButton],
  );
  #refresh;

  /** @param {PageContext} context */
  constructor(context) {
    this.#context = context;
    this.#refresh = startPolling(context, this.#pollNotice, POLL_INTERVAL_MS, (signal) => this.#load(signal));
    this.#ruleSelect.addEventListener('change', () => this.#showHistoryPage([]));
  }

  render() {
    const { root, session } = this.#context;
    const createRuleButton = createButton('New rule', () => this.#runAction(() => editRule(session.api)), {
      class: 'primary',
    });
    setChildren(
      root,
      createPageHeading('Alerts', DESCRIPTION, session.hasFlag('W') && createRuleButton),
      this.#pollNotice.element,
      this.#notice.element,
      [this.#alertTable, this.#ruleTable, this.#historyTable, this.#channelTable].map(({ element }) => element),
    );
  }

  /** @param {() => Promise<unknown>} action */
  #runAction(action) {
    return this.#notice.run(() => action().finally(this.#refresh));
  }

  /** @param {string[]} pages */
  #showHistoryPage(pages) {
    this.#historyPages = pages;
    this.#olderButton.disabled = true;
    return this.#refresh();
  }

  /** @param {AbortSignal} signal */
  async #load(signal) {
    const { api } = this.#context.session;
    const historyRule = this.#ruleSelect.value;
    const historyFilter = { rule: historyRule || undefined, limit: HISTORY_PAGE_SIZE, page: this.#historyPages.at(-1) };
    const [page, { rules }, { channels }, { transitions, next }] = await Promise.all([
      api.alerts.list({}, { signal }),
      api.rules.list({ signal }),
      api.alerts.listChannels({ signal }),
      api.alerts.getHistory(historyFilter, { signal }),
    ]);
    const { alerts } = page;
    this.#rules = new Map(rules.map((rule) => [rule.name, rule]));
    const listedAlerts = alerts.toSorted((a, b) => a.state.localeCompare(b.state)).slice(0, MAX_LISTED_ALERTS);
    const warning = describeMissingAlerts(page, rules);
    const remarks = [
      alerts.length > listedAlerts.length &&
        `The first ${listedAlerts.length} of ${formatCount(alerts.length)} alerts.`,
      warning,
    ];
    setText(this.#noAlerts.children[0], warning ? 'Alert status unknown' : 'Nothing is firing');
    this.#alertTable.show(
      listedAlerts.map((alert) => [JSON.stringify([alert.rule, alert.labels]), this.#createAlertCells(alert)]),
      remarks.filter(Boolean).join(' '),
    );
    this.#ruleTable.show(rules.map((rule) => [rule.name, this.#createRuleCells(rule)]));
    this.#channelTable.show(channels.map((channel) => [channel.name, createChannelCells(channel)]));
    this.#historyTable.show(
      transitions.map((transition, index) => [
        String(index),
        [
          h('td', {}, formatZonedSecond(transition.at)),
          h('td', {}, createBadge(transition.state)),
          ...this.#createIdentityCells(transition),
        ],
      ]),
    );
    this.#nextHistoryPage = next;
    this.#newerButton.disabled = !this.#historyPages.length;
    this.#olderButton.disabled = !next;

    const names = rules.filter(({ kind }) => kind === 'alert').map(({ name }) => name);
    const [allOption, ...options] = this.#ruleSelect.options;
    if (names.join() !== options.map(({ value }) => value).join()) {
      setChildren(
        this.#ruleSelect,
        allOption,
        names.map((name) => h('option', { value: name }, name)),
      );
      this.#ruleSelect.value = names.includes(historyRule) ? historyRule : '';
    }
  }

  /** @param {AlertIdentity & { summary?: string | null }} alert */
  #createIdentityCells({ rule, labels, value, summary }) {
    const isSilence = value !== null && this.#rules.get(rule)?.silent_for;
    return [
      h('td', { class: 'wrap' }, rule, summary && h('div', { class: 'muted' }, summary)),
      h('td', { class: 'wrap muted' }, describeAlertLabels(labels) || createPlaceholder()),
      h(
        'td',
        { class: 'number', title: value },
        isSilence ? `silent for ${formatCount(Math.round(value))} s` : formatRounded(value),
      ),
    ];
  }

  /** @param {Alert} alert */
  #createAlertCells(alert) {
    const { state, muted, since, rule } = alert;
    return [
      h('td', {}, createBadge(state), muted && [' ', createBadge('muted')]),
      ...this.#createIdentityCells(alert),
      h('td', { title: formatZonedSecond(since) }, formatAge(since)),
      createActionsCell(this.#rules.get(rule)?.can_modify && this.#createMuteButton(rule, muted)),
    ];
  }

  /**
   * @param {string} name
   * @param {boolean} isMuted
   */
  #createMuteButton(name, isMuted) {
    const { api } = this.#context.session;
    const toggleMute = () => (isMuted ? api.rules.set(name, { muted_until: null }) : muteRule(api, name));
    return createRowButton(isMuted ? 'Unmute' : 'Mute', name, () => this.#runAction(toggleMute));
  }

  /** @param {RuleInfo} rule */
  #createRuleCells(rule) {
    const { api } = this.#context.session;
    const { name, kind, muted_until: mutedUntil } = rule;
    const isMuted = mutedUntil !== null && parseTime(mutedUntil) > getCurrentTime();
    const qualifier =
      kind === 'record'
        ? `recorded every ${rule.every} as ${rule.metric}`
        : rule.silent_for
          ? `silent for ${rule.silent_for}`
          : rule.for && `for ${rule.for}`;
    return [
      h('td', { class: 'wrap' }, name),
      h('td', { class: 'wrap' }, h('span', { class: 'mono' }, rule.expr), ' ', h('small', {}, qualifier)),
      h(
        'td',
        { class: 'wrap' },
        isMuted
          ? createBadge(`muted until ${formatZonedSecond(mutedUntil)}`)
          : rule.notify?.join(', ') || createPlaceholder('nobody'),
      ),
      h(
        'td',
        { class: 'wrap' },
        createBadge(rule.health === 'unknown' ? 'not run yet' : rule.health),
        ' ',
        h('small', {}, rule.last_error),
      ),
      createActionsCell(
        rule.can_modify && [
          kind === 'alert' && this.#createMuteButton(name, isMuted),
          createRowButton('Edit', name, () => this.#runAction(() => editRule(api, name))),
          createRowButton('Delete', name, () => this.#runAction(() => deleteRule(api, name)), { destructive: true }),
        ],
      ),
    ];
  }
}

/** @param {Channel} channel */
function createChannelCells({ name, health, last_error, last_success, pending }) {
  return [
    h('td', { class: 'wrap' }, name),
    h(
      'td',
      { class: 'wrap' },
      createBadge(health === 'unknown' ? 'not used yet' : health),
      ' ',
      h('small', {}, last_error),
    ),
    h('td', {}, last_success ? formatAge(last_success) : createPlaceholder('never')),
    h('td', { class: 'number' }, formatCount(pending)),
  ];
}
