// Edits a Tag's settings.

import { createField, createInput, createSelect } from '../../shared/components.js';
import { h } from '../../shared/dom.js';
import { getChangedFields, openDialog, saveIfUnchanged } from '../dialogs.js';
import { createLabelEditor } from '../label-editor.js';
import { hasTimeAxis, INTERPOLATIONS, isDiscrete, STEP_INTERPOLATIONS } from '../series.js';
import { parseNumber } from '../values.js';

/** @import { Interpolation, MetricApi } from '../../client/index.js' */

/**
 * @param {MetricApi} api
 * @param {string} address
 */
export async function editTag(api, address) {
  const [before, { discriminations }] = await Promise.all([api.getTag(address), api.listDiscriminations()]);
  const canLink = isDiscrete(address) && !before.text_states;
  const nameInput = createInput({ value: before.name });
  const unitInput = createInput({ value: before.unit, size: 8 });
  const maxGapInput = createInput({ value: before.max_gap, size: 8, placeholder: 'none' });
  const metricInput = createInput({ value: before.metric, class: 'mono', placeholder: 'boiler_temp' });
  const labelEditor = createLabelEditor(before.labels);
  const interpolationSelect = createSelect(
    isDiscrete(address) ? STEP_INTERPOLATIONS : INTERPOLATIONS,
    before.interpolation ?? '',
  );
  const discriminationSelect = createSelect(
    [['', 'None'], ...discriminations.map(({ name }) => name)],
    before.discrimination ?? '',
  );

  async function submit() {
    const maxGap = maxGapInput.value.trim() || null;
    const changes = getChangedFields(before, {
      name: nameInput.value || null,
      unit: unitInput.value || null,
      interpolation: /** @type {Interpolation} */ (interpolationSelect.value),
      discrimination: canLink ? discriminationSelect.value || null : before.discrimination,
      max_gap: maxGap && !hasTimeAxis(address) ? parseNumber(maxGap, 'Max gap') : maxGap,
      metric: metricInput.value.trim() || null,
      labels: labelEditor.read(),
    });
    await saveIfUnchanged(address, before, Object.keys(changes), (expected) =>
      api.setTag(address, { ...changes, expected }),
    );
  }
  return openDialog(
    { title: `Tag ${address} (${before.dtype})`, action: 'Save', submit },
    createField('Name', nameInput),
    h(
      'div',
      { class: 'row fields' },
      createField('Unit', unitInput),
      createField('Interpolation', interpolationSelect),
      createField('Max gap', maxGapInput),
    ),
    h(
      'small',
      {},
      'Interpolation estimates the values between points. Max gap, such as 10m, is how long a reading stays valid.',
    ),
    canLink && createField('Discrimination', discriminationSelect, 'Gives each state its text.'),
    createField('Metric', metricInput, 'With the labels, it names the series in selectors and PromQL.'),
    labelEditor.element,
  );
}
