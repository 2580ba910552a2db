"""The `detail` of an audit entry: a JSON object that travels as an attachment of the entry's journal record."""

from collections.abc import Mapping
from typing import Any

import msgspec

from metric_broker.store.journal.record import JournalRecord

ATTACHMENT_NAME = "audit"
MAX_DETAIL_BYTES = 64 << 10
# Any key can cause errors, so their details must not let it fill the disk.
MAX_ERROR_DETAIL_BYTES = 1 << 10


def attach_detail(record: JournalRecord, detail: Mapping[str, Any], *, is_error: bool = False) -> None:
    """Attach `detail` to the only event of `record`. Fields that exceed the size limit are replaced by `truncated`."""
    assert len(record.events) == 1
    free_bytes = MAX_ERROR_DETAIL_BYTES if is_error else MAX_DETAIL_BYTES
    fields = {}
    for name, value in detail.items():
        encoded = msgspec.json.encode(value)
        if len(encoded) <= free_bytes:
            fields[name], free_bytes = msgspec.Raw(encoded), free_bytes - len(encoded)
        else:
            fields["truncated"] = msgspec.Raw(b"true")
    if fields or record.deletion:  # a purge's outcome is added when it is read
        record.attachments[ATTACHMENT_NAME] = msgspec.json.encode(fields)
