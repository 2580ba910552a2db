// The MQTT page: the topic tree with last payloads, the mappings that record topics, and the devices.

import { createButton, createEmptyState, createInput, Notice } from '../../shared/components.js';
import { h, setChildren } from '../../shared/dom.js';
import { formatRanges } from '../group-ranges.js';
import { buildPageUrl } from '../navigation.js';
import {
  createActionsCell,
  createActionsHeading,
  createNumberHeading,
  createPageHeading,
  createPlaceholder,
  createRowButton,
} from '../page-components.js';
import { PolledTable, startPolling } from '../polled-table.js';
import { formatAge } from '../time.js';
import { formatCount, formatQuantity } from '../values.js';
import { deleteMapping, editMapping, recordTopic } from './mappings.js';
import { listTopicNodes, matchesFilter } from './topic-tree.js';

/** @import { MappingInfo, MqttClientInfo } from '../../client/index.js' */
/** @import { PageContext } from '../navigation.js' */
/** @import { TopicNode } from './topic-tree.js' */

const DESCRIPTION = 'What devices publish, and which of it is recorded as series.';
const POLL_INTERVAL_MS = 2000;
const MAX_LISTED_TOPICS = 500;
const MAX_LISTED_CLIENTS = 200;

/** @param {PageContext} context */
export function showMqttPage(context) {
  new MqttPage(context).render();
}

class MqttPage {
  #context;
  #notice = new Notice();
  #pollNotice = new Notice();
  #topicInput = createInput({ type: 'search', class: 'mono', placeholder: 'tele/#', 'aria-label': 'Topic filter' });
  #clientInput = createInput({ type: 'search', placeholder: 'Find a client id', 'aria-label': 'Find a device' });
  /** @type {Set<string>} */
  #collapsedPaths = new Set();
  /** @type {Set<string>} the topics whose payload is shown in full */
  #expandedPayloads = new Set();
  #canRecord;
  #topicTable;
  #mappingTable;
  #clientTable;
  #refresh;

  /** @param {PageContext} context */
  constructor(context) {
    const { session } = context;
    this.#context = context;
    this.#canRecord = session.hasFlag('P') && session.hasFlag('W');
    const noTopics = createEmptyState(
      'No messages',
      'Start the broker with ',
      h('code', {}, '--mqtt-port 1883'),
      ', and give each device a key as its password.',
    );
    this.#topicTable = new PolledTable(
      'Topics',
      ['Topic', 'Last payload', 'Age', createActionsHeading()],
      noTopics,
      this.#topicInput,
    );
    this.#mappingTable = new PolledTable(
      'Mappings',
      ['Name', 'Topic', 'Groups', createNumberHeading('Points'), 'Health', createActionsHeading()],
      createEmptyState('Nothing is recorded', 'Messages are delivered, but become series only through a mapping.'),
      this.#canRecord && createButton('New mapping', () => this.#runAction(() => editMapping(session))),
    );
    const clientHeadings = ['Client id', 'State', 'Key', 'MQTT', 'Subscriptions', createNumberHeading('Queued')];
    this.#clientTable = new PolledTable('Devices', clientHeadings, createEmptyState('No devices'), this.#clientInput);
    this.#refresh = startPolling(context, this.#pollNotice, POLL_INTERVAL_MS, (signal) => this.#load(signal));
    for (const input of [this.#topicInput, this.#clientInput]) input.addEventListener('input', this.#refresh);
  }

  render() {
    const { root, session } = this.#context;
    const tables = [this.#topicTable, this.#mappingTable, ...(session.me.admin ? [this.#clientTable] : [])];
    setChildren(
      root,
      createPageHeading('MQTT', DESCRIPTION),
      this.#pollNotice.element,
      this.#notice.element,
      tables.map(({ element }) => element),
    );
  }

  /** @param {() => Promise<unknown>} action */
  #runAction(action) {
    return this.#notice.run(() => action().finally(this.#refresh));
  }

  /** @param {AbortSignal} signal */
  async #load(signal) {
    const { api, client, me } = this.#context.session;
    const text = this.#topicInput.value.trim();
    const filter = !text || text.endsWith('#') ? text || undefined : `${text.replace(/\/$/, '')}/#`;
    const search = this.#clientInput.value.trim() || undefined;
    const [{ topics, total }, { mappings }, clientList, keyList] = await Promise.all([
      api.mqtt.listTopics({ filter, limit: MAX_LISTED_TOPICS }, { signal }),
      api.mqtt.mappings.list({ signal }),
      me.admin ? api.mqtt.listClients({ search, limit: MAX_LISTED_CLIENTS }, { signal }) : undefined,
      me.admin ? client.listKeys({ signal }) : undefined,
    ]);
    const nodes = listTopicNodes(topics, this.#collapsedPaths);
    this.#topicTable.show(
      nodes.map((node) => [node.path, this.#createTopicCells(node, mappings)]),
      total > topics.length && `The first ${topics.length} of ${formatCount(total)} topics. Filter to see the others.`,
    );
    this.#mappingTable.show(mappings.map((mapping) => [mapping.name, this.#createMappingCells(mapping)]));
    if (!clientList) return;
    const keyNames = new Map(keyList?.keys.map(({ id, name }) => [id, name]));
    this.#clientTable.show(
      clientList.clients.map((info) => [info.client_id, createClientCells(info, keyNames)]),
      clientList.total > clientList.clients.length &&
        `The first ${clientList.clients.length} of ${formatCount(clientList.total)} devices.`,
    );
  }

  /**
   * @param {Set<string>} paths
   * @param {string} path
   */
  #toggle(paths, path) {
    if (!paths.delete(path)) paths.add(path);
    return this.#refresh();
  }

  /**
   * @param {TopicNode} node
   * @param {MappingInfo[]} mappings
   */
  #createTopicCells({ path, label, depth, descendantCount, info }, mappings) {
    const text = label || '(empty)';
    const isExpanded = !this.#collapsedPaths.has(path);
    const toggleAttributes = {
      class: 'branch',
      'aria-expanded': String(isExpanded),
      'aria-label': `Topics under ${path}`,
    };
    const name = descendantCount
      ? createButton(text, () => this.#toggle(this.#collapsedPaths, path), toggleAttributes)
      : text;
    const nameCell = h(
      'td',
      { class: 'mono topic', title: path },
      name,
      descendantCount > 0 && h('small', {}, ` ${formatQuantity(descendantCount, 'topic')}`),
    );
    nameCell.style.setProperty('--depth', String(depth));
    if (!info) return [nameCell, h('td'), h('td'), createActionsCell()];

    const payloadClass = `mono payload${this.#expandedPayloads.has(path) ? ' expanded' : ''}`;
    const payload = createButton(info.payload || '(empty)', () => this.#toggle(this.#expandedPayloads, path), {
      class: payloadClass,
      title: formatQuantity(info.bytes, 'byte'),
    });
    const isRecorded = mappings.some((mapping) => mapping.health === 'ok' && matchesFilter(mapping.topic, path));
    const record = async () => {
      const { name, groups } = await recordTopic(this.#context.session, path);
      this.#notice.show(`From its next message on, ${path} is recorded in Group ${formatRanges(groups)} as ${name}.`);
    };
    return [
      nameCell,
      h('td', { class: 'payload-cell' }, payload),
      h(
        'td',
        { class: 'muted' },
        info.at ? formatAge(info.at) : 'unknown',
        info.retained && [' ', h('span', { class: 'badge' }, 'retained')],
      ),
      createActionsCell(
        isRecorded
          ? h('span', { class: 'badge ok' }, 'recorded')
          : this.#canRecord && createRowButton('Record', path, () => this.#runAction(record)),
      ),
    ];
  }

  /** @param {MappingInfo} mapping */
  #createMappingCells({ name, topic, groups, points, errors, health, last_error }) {
    const { session } = this.#context;
    const severity = health !== 'ok' ? 'error' : errors ? 'warning' : 'ok';
    const [firstGroup] = groups.flat();
    const groupsText = formatRanges(groups);
    return [
      h('td', { class: 'wrap' }, name),
      h('td', { class: 'mono wrap' }, topic),
      h(
        'td',
        { class: 'mono' },
        session.hasFlag('S', firstGroup)
          ? h('a', { href: buildPageUrl(`groups/${firstGroup}`) }, groupsText)
          : groupsText,
      ),
      h('td', { class: 'number' }, formatCount(points)),
      h(
        'td',
        { class: 'wrap' },
        h('span', { class: `badge ${severity}` }, severity === 'warning' ? formatQuantity(errors, 'error') : health),
        ' ',
        h('small', {}, last_error),
      ),
      createActionsCell(
        this.#canRecord && [
          createRowButton('Edit', name, () => this.#runAction(() => editMapping(session, name))),
          createRowButton('Delete', name, () => this.#runAction(() => deleteMapping(session.api, name)), {
            destructive: true,
          }),
        ],
      ),
    ];
  }
}

/**
 * @param {MqttClientInfo} info
 * @param {Map<string, string>} keyNames by id
 */
function createClientCells({ client_id, connected, since, key, version, subscriptions, queued_messages }, keyNames) {
  const state = h('span', { class: connected ? 'badge ok' : 'badge' }, connected ? 'connected' : 'offline');
  return [
    h('td', { class: 'mono wrap' }, client_id),
    h('td', {}, state, ' ', h('small', {}, formatAge(since))),
    h('td', { class: 'wrap' }, keyNames.get(key) || `key ${key}`),
    h('td', { class: 'muted' }, version),
    h('td', { class: 'mono wrap' }, subscriptions.join(', ') || createPlaceholder()),
    h('td', { class: 'number' }, formatCount(queued_messages)),
  ];
}
