"""The scanner against a plain model, and every decoder against random corruption."""

import random

import pytest

from metric_broker.wire.mqtt import decoder, scanner
from metric_broker.wire.mqtt.codes import PacketError
from tests.support import mqtt
from tests.support.bounds_checks import run_with_bounds_checks

PROPERTIES = [
    b"",
    b"\1\1",
    b"\2\0\0\0\x09\x26" + mqtt.encode_text("k") * 2,
    b"\x23\0\1\x09" + mqtt.encode_text("c" * 200),
]


def generate_packet(generator, version):
    properties = generator.choice(PROPERTIES)
    topic, payload = (
        "é/"[: generator.randrange(3)] * generator.randrange(70),
        generator.randbytes(generator.randrange(9)),
    )
    publish = mqtt.encode_publish(
        topic, payload, generator.randrange(3), generator.randrange(1, 65536), False, version, properties
    )
    others = [mqtt.encode_subscribe("a/#", "b", version=version), mqtt.encode_ack(mqtt.PUBREL, 9), b"\xc0\0"]
    return generator.choice([publish] * 3 + others)


def corrupt_bytes(generator, data):
    data = bytearray(data)
    for _ in range(generator.randrange(4)):
        start = generator.randrange(len(data) + 1)
        replacement = generator.choices([0, 1, 0x7F, 0x80, 0xFF, generator.randrange(256)], k=generator.randrange(3))
        data[start : start + generator.randrange(3)] = replacement
    return bytes(data)


def split_varint(data):
    """Return the value and the rest. Raises `EOFError` if `data` ends first, and `ValueError` if it is too long."""
    for size in range(1, 5):
        if size > len(data):
            raise EOFError
        if data[size - 1] < 128:
            return sum((byte & 127) << 7 * index for index, byte in enumerate(data[:size])), data[size:]
    raise ValueError


def scan_publish_reference(first_byte, body, version):
    qos, topic_size = first_byte >> 1 & 3, int.from_bytes(body[:2])
    topic, rest, properties = body[2 : 2 + topic_size], body[2 + topic_size :], b""
    if qos == 3 or first_byte & 14 == 8 or len(body) < 2 + topic_size + 2 * bool(qos) or 0 in topic:
        raise ValueError
    packet_id, rest = (int.from_bytes(rest[:2]), rest[2:]) if qos else (0, rest)
    if version == 5:
        try:
            size, after_size = split_varint(rest)
        except EOFError:
            raise ValueError from None
        if size > len(after_size):
            raise ValueError
        properties, rest = rest[: len(rest) - len(after_size) + size] if size else b"", after_size[size:]
    if qos and not packet_id:
        raise ValueError
    return first_byte, topic, packet_id, properties, rest


def scan_reference(data, version):
    """Return the packets, with "error" for an invalid one, and the unscanned bytes."""
    packets = []
    while data:
        try:
            size, rest = split_varint(data[1:])
            if len(data) - len(rest) + size > 2 * 2**20:
                raise ValueError
            if size > len(rest):
                break
            packets.append(
                scan_publish_reference(data[0], rest[:size], version) if data[0] >> 4 == 3 else (data[0], rest[:size])
            )
        except EOFError:
            break
        except ValueError:
            return [*packets, "error"], b""
        data = b"" if data[0] >> 4 == mqtt.DISCONNECT else rest[size:]
    return packets, data


def describe_packet(data, packet):
    _, start, topic_end, properties_start, payload_start, end, packet_id, first_byte, error = packet
    if error or first_byte >> 4 != 3:
        return "error" if error else (first_byte, data[start:end])
    return (
        first_byte,
        data[start + 2 : topic_end],
        packet_id,
        data[properties_start:payload_start],
        data[payload_start:end],
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_scanner_agrees_with_its_model_whatever_its_neighbors_send(seed):
    generator = random.Random(seed)
    versions = [generator.choice([4, 5]) for _ in range(600)]
    streams = [
        b"".join(generate_packet(generator, version) for _ in range(generator.randrange(5))) for version in versions
    ]
    streams = [corrupt_bytes(generator, stream) for stream in streams]
    chunks = [chunk for stream in streams for chunk in (stream[:5], stream[5:])]
    data, packets, remainders = scanner.scan_packets(chunks, [2] * len(streams), versions)
    actual, data_bytes = [([], b"") for _ in streams], data.tobytes()
    for packet in packets.tolist():
        actual[packet[0]][0].append(describe_packet(data_bytes, packet))
    for sender, remainder, missing_bytes in remainders:
        assert missing_bytes > 0
        actual[sender] = actual[sender][0], remainder
    assert actual == list(map(scan_reference, streams, versions, strict=True))
    assert 50 < sum("error" in packets for packets, _ in actual) < 500
    publishes = packets[(packets["first_byte"] >> 4 == 3) & (packets["error"] == 0)]
    expected_topics = [describe_packet(data_bytes, packet)[1] for packet in publishes.tolist()]
    assert [
        topic.encode(errors="surrogateescape") for topic in scanner.extract_topics(data, publishes)
    ] == expected_topics


def test_a_flood_of_control_packets_is_scanned_in_parts():
    _, packets, remainders = scanner.scan_packets([b"\xc0\0" * 100_000, b"\xc0\0"], [1, 1], [4, 4])
    ((sender, remainder, missing_bytes),) = remainders
    assert (sender, missing_bytes, len(remainder)) == (0, 0, 2 * (100_001 - len(packets)))
    assert len(packets) < 5000 and packets["sender"][-1] == 1


def test_a_flood_of_topic_aliases_is_scanned_in_parts_and_leaves_each_sender_a_share():
    aliased = bytes.fromhex("30 06 0000 03 23 0001")
    _, packets, remainders = scanner.scan_packets([aliased * 100_000] * 2 + [aliased * 10], [1] * 3, [5] * 3)
    counts = [packets["sender"].tolist().count(sender) for sender in range(3)]
    assert counts == [4096, 1366, 10]
    assert remainders == [(sender, aliased * (100_000 - counts[sender]), 0) for sender in range(2)]


@pytest.mark.parametrize("version", [4, 5])
def test_a_corrupt_packet_decodes_or_raises_packet_error(version):
    generator, outcomes = random.Random(version), set()
    will = ("a", "b", 1, True, b"\x18\0\0\0\1" + PROPERTIES[2])
    connect = mqtt.encode_connect("secret", "id", version, properties=b"\x11\0\0\0\1\x21\0\1", will=will)
    decoded = decoder.decode_connect(connect[decoder.find_connect_body(connect)])
    assert (decoded.client_id, decoded.password, decoded.will.topic) == ("id", "secret", "a")
    assert "secret" not in repr(decoded)

    def decode_connect(data):
        span = decoder.find_connect_body(data or b"\x10")
        return span and decoder.decode_connect(data[span])

    def decode_control_packet(data):
        return decoder.decode_control_packet(int.from_bytes(data[:1]), data[2:], version)

    controls = [
        mqtt.encode_subscribe("a", "$share/g/b", version=version),
        b"\xa2\6\0\1\0\0\1a",
        b"\xe0\7\4\5\x11\0\0\0\1",
    ]
    cases = [(decode_connect, connect), *((decode_control_packet, packet) for packet in [*controls, b"\x40\2\0\1"])]
    cases += [(decoder.decode_publish_properties, mqtt.encode_properties(5, properties)) for properties in PROPERTIES]
    for decode, data in generator.choices(cases, k=15_000):
        try:
            outcomes.add(type(decode(corrupt_bytes(generator, data))).__name__)
        except PacketError as error:
            outcomes.add(error.reason.name)
    assert outcomes > {"ConnectPacket", "SubscribePacket", "PublishProperties", "MALFORMED_PACKET", "PROTOCOL_ERROR"}


def test_the_kernels_stay_within_their_buffers():
    run_with_bounds_checks("tests/wire/mqtt", "-k", "model")
