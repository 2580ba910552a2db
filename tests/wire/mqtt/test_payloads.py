"""Splitting a payload into a template and numbers never changes what it means."""

import json
import random
from functools import partial

import msgspec
import numpy as np
import pytest

from metric_broker.kernels.buffers import pad_bytes
from metric_broker.model.text_states import is_storable_text
from metric_broker.wire.mqtt.payloads import read_timestamp, replace_placeholders, split_payloads

SCALARS = ["0", "-0.0", "17", "-3.25", "1e5", "2.5E-07", "1e308", "9007199254740993", "true", "null", '"12"', r'"\\"']
SCALARS += [r'"a\"1"', '"é"', "0.1234567890123456789", "1" * 40]
SCALARS += ['"2026-11-02T10:00"', '"2026-11-02T10:00:00.123+01:00"', '"2026-11-02"']
NOISE = ["-", ".", "e", "+", "0", "1", '"', "\\", ",", " ", "\0", "\1", "\2", "}", "e999"]


def generate_json(generator, depth=0):
    children = [generate_json(generator, depth + 1) for _ in range(generator.randrange(4) if depth < 3 else 0)]
    if not children:
        return generator.choice(SCALARS)
    if generator.random() < 0.3:
        return f"[{', '.join(children)}]"
    return "{" + ",".join(f'"k{generator.randrange(4)}":{child}' for child in children) + "}"


def decode_or_none(data, convert_number):
    """Return the JSON as text, in which -0.0 and 0.0 differ, with each number converted; None if it is invalid."""
    try:
        msgspec.json.decode(data)
    except msgspec.DecodeError:
        return None
    return json.dumps(json.loads(data, parse_int=convert_number, parse_float=convert_number))


@pytest.mark.parametrize("seed", range(3))
def test_a_template_with_its_numbers_agrees_with_the_json_model(seed):
    generator, payloads = random.Random(seed), [b"", b"7" * 5000]
    for _ in range(2000):
        text = generate_json(generator)
        index = generator.randrange(len(text) + 1)
        payloads.append((text[:index] + generator.choice([""] * 14 + NOISE) + text[index:]).encode())
    ends = np.cumsum(list(map(len, payloads)))
    data = b"".join(payloads)
    templates, numbers, value_starts, offsets = split_payloads(pad_bytes(data), np.append(0, ends[:-1]), ends)
    assert len(templates) == len(payloads) and sum(map(bool, templates)) > 1000
    assert sum(b"\2" in template for template in templates) > 200

    def get_value(offset, text):
        if (placeholder := int(text)) >= 0:
            return numbers[offset + placeholder]
        timestamp = read_timestamp(data, value_starts[offset + ~placeholder])
        assert not is_storable_text(timestamp)
        return timestamp

    for payload, template, offset in zip(payloads, templates, offsets, strict=True):
        if template:
            actual = decode_or_none(replace_placeholders(template), partial(get_value, offset))
            assert actual == decode_or_none(payload, lambda text: float(json.loads(text))), payload
