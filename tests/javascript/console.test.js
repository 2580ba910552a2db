// Seeded property tests of the console's modules that need no DOM. Temporal is the model for time zones.

import assert from 'node:assert/strict';
import { test } from 'node:test';
import { alignRange } from '../../src/metric_broker/web/console/chart/buckets.js';
import { applyScale, chooseScale, computeYAxis } from '../../src/metric_broker/web/console/chart/y-scale.js';
import { findCrossedThreshold, expandVariables } from '../../src/metric_broker/web/console/dashboards/document.js';
import { listTopicNodes } from '../../src/metric_broker/web/console/mqtt/topic-tree.js';
import { formatZonedTime, HOUR, parseZonedTime, setTimeZone } from '../../src/metric_broker/web/console/time.js';
import { createSeededRandom } from './random.js';

const ZONES = ['UTC', 'Europe/Berlin', 'America/Santiago', 'America/Havana', 'Australia/Lord_Howe', 'Asia/Kathmandu'];

/** Yields times within two days of a zone's DST transitions, or of a fixed date if it has none. */
function* generateTimes(zone, random) {
  let anchor = Temporal.ZonedDateTime.from(`2024-01-01T00:00[${zone}]`);
  for (let index = 0; index < 4; index++) {
    anchor = anchor.getTimeZoneTransition('next') ?? anchor;
    for (let count = 0; count < 60; count++) {
      const minutes = random(2) ? random(240) - 120 : random(5760) - 2880;
      yield anchor.add({ minutes }).add({ nanoseconds: random(2) * random(1e9) });
    }
  }
}

test('a time is shown as the zone shows it, and is read back exactly', () => {
  const random = createSeededRandom(1);
  for (const zone of ZONES) {
    assert.ok(setTimeZone(zone));
    for (const time of generateTimes(zone, random)) {
      const text = formatZonedTime(time.epochNanoseconds);
      assert.equal(text.replace(/ [+-].*/, ''), time.toPlainDateTime().toString().replace('T', ' '));
      assert.equal(parseZonedTime(text, 'time'), time.epochNanoseconds, `${text} in ${zone}`);
      assert.equal(parseZonedTime(text.slice(0, 10), 'date'), time.startOfDay().epochNanoseconds, `${text} in ${zone}`);
    }
  }
  assert.deepEqual(['Mars', '+01:00', ''].map(setTimeZone), [false, false, false]);
});

test('an aligned range contains the original, and starts on a round local time', () => {
  const random = createSeededRandom(2);
  const isMidnight = (time) => time.hour === 0 && time.minute === 0;
  const startChecks = {
    '15m': (time) => time.minute % 15 === 0,
    '8h': (time) => time.hour % 8 === 0 && time.minute === 0,
    '1d': isMidnight,
    '1w': (time) => isMidnight(time) && time.dayOfWeek === 1,
    '3mo': (time) => isMidnight(time) && time.day === 1 && time.month % 3 === 1,
  };
  for (const zone of ZONES) {
    setTimeZone(zone);
    for (const { epochNanoseconds: from } of generateTimes(zone, random)) {
      const until = from + BigInt(1 + random(100)) * HOUR;
      for (const [every, isRound] of Object.entries(startChecks)) {
        const aligned = alignRange({ from, until }, every);
        const start = new Temporal.ZonedDateTime(aligned.from, zone);
        assert.ok(aligned.from <= from && until <= aligned.until && isRound(start), `${every} from ${start}`);
      }
    }
  }
});

test('any y values get a finite axis that contains them, with distinct short labels', () => {
  const random = createSeededRandom(3);
  const samples = [[0], [-1.7e308, 1.7e308], [5e-324, 1e-323], [2n ** 64n - 3n, 2n ** 64n - 1n], [0.1, 0.1 + 2 ** -56]];
  for (let index = 0; index < 2000; index++) {
    const value = (random(2000) - 1000) * 10 ** (random(2) ? random(600) - 303 : random(16) - 6);
    samples.push([value, value * (1 + (random(3) - 1) * 10 ** -random(16))]);
  }
  for (const ys of samples) {
    const scale = chooseScale(ys);
    const values = ys.map((y) => applyScale(y, scale));
    const { bottom, top, ticks } = computeYAxis(values, scale, 6);
    const labels = ticks.map(({ label }) => label);
    assert.ok(Number.isFinite(top - bottom) && values.every((value) => bottom < value && value < top), `${ys}`);
    assert.ok(labels.length >= 2 && new Set(labels).size === labels.length, `${ys}: ${labels}`);
    assert.ok(
      labels.every((label) => label.length <= 14),
      `${ys}: ${labels}`,
    );
  }
});

test('the topic tree lists each topic once, under a path that spells it', () => {
  const random = createSeededRandom(4);
  const createTopic = () => Array.from({ length: 1 + random(4) }, () => ['', 'a', 'b'][random(3)]).join('/');
  for (let round = 0; round < 200; round++) {
    const topics = [...new Set(Array.from({ length: random(12) }, createTopic))].sort();
    const labels = [];
    const spelledTopics = listTopicNodes(
      topics.map((topic) => ({ topic })),
      new Set(),
    ).flatMap(({ label, depth, info }) => {
      labels.splice(depth, Infinity, label);
      return info ? labels.join('/') : [];
    });
    assert.deepEqual(spelledTopics.sort(), topics);
  }
});

test('a variable stays text in its string, and the closest threshold applies', () => {
  const tile = { expr: `a{x="$site", y=~'$site|b', z="$other"}` };
  const { expr } = expandVariables(tile, new Map([['site', `."'`]]));
  assert.equal(expr, String.raw`a{x=".\"'", y=~'\\."\'|b', z="$other"}`);

  const thresholds = [
    { above: 80, color: 'red' },
    { above: 70, color: 'amber' },
    { above: 10, below: 20, color: 'green' },
  ];
  const colors = [90, 80, 30, 15n, null, 'ON'].map((value) => findCrossedThreshold(thresholds, value)?.color);
  assert.deepEqual(colors, ['red', 'amber', undefined, 'green', undefined, undefined]);
});
