// Arranges MQTT topics as a tree, and matches them against mappings.

/** @import { TopicInfo } from '../../client/index.js' */

/**
 * @typedef {object} TopicNode
 * @property {string} path its levels from the root
 * @property {string} label its levels below its parent: a chain of only children is one node
 * @property {number} depth
 * @property {number} descendantCount the number of topics below it
 * @property {TopicInfo} [info] present if a message was published to `path` itself
 */

/**
 * Lists the nodes in display order, without those below a collapsed one.
 * @param {TopicInfo[]} topics
 * @param {Set<string>} collapsedPaths
 */
export function listTopicNodes(topics, collapsedPaths) {
  /** @type {TopicNode[]} */
  const nodes = [];

  /**
   * @param {{ levels: string[], info: TopicInfo }[]} entries that share their first `start` levels
   * @param {number} start
   * @param {number} depth
   */
  function visitChildren(entries, start, depth) {
    for (const branch of Map.groupBy(entries, ({ levels }) => levels[start]).values()) {
      const { levels } = branch[0];
      let end = start + 1;
      while (end < levels.length && branch.every((entry) => entry.levels[end] === levels[end])) end++;
      const path = levels.slice(0, end).join('/');
      const descendants = branch.filter((entry) => entry.levels.length > end);
      const info = branch.find((entry) => entry.levels.length === end)?.info;
      nodes.push({ path, label: levels.slice(start, end).join('/'), depth, descendantCount: descendants.length, info });
      if (!collapsedPaths.has(path)) visitChildren(descendants, end, depth + 1);
    }
  }

  visitChildren(
    topics.map((info) => ({ levels: info.topic.split('/'), info })),
    0,
    0,
  );
  return nodes;
}

/**
 * @param {string} filter a mapping's `topic`, in which `{name}` matches one level
 * @param {string} topic
 */
export function matchesFilter(filter, topic) {
  const [patterns, levels] = [filter.split('/'), topic.split('/')];
  for (const [index, pattern] of patterns.entries()) {
    if (pattern === '#') return true;
    if (index >= levels.length || !(pattern === levels[index] || /^(\+|\{.+\})$/.test(pattern))) return false;
  }
  return patterns.length === levels.length;
}
