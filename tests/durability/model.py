"""What a Domain should hold, in plain dicts and lists. x and y are the integers that the core tasks with."""

from collections import Counter, defaultdict
from typing import NamedTuple

from metric_broker.model.addresses import get_group, get_tag, make_address
from metric_broker.model.batch import NO_X
from metric_broker.model.dtypes import SNS, get_dtype, get_x_digit
from metric_broker.model.errors import ErrorCode
from metric_broker.model.ops import OpType
from metric_broker.model.times import DAY, MINUTE
from metric_broker.store.audit.entries import ERROR_CODES

FORBIDDEN_GROUP = 9
_MAX_BYTES_PER_OP = 30
_MAX_OTHER_BYTES = 250


class Pub(NamedTuple):
    address: int
    x: int
    y: int
    ack: bool

    @property
    def is_allowed(self):
        return get_group(self.address) != FORBIDDEN_GROUP


class AuditEntry(NamedTuple):
    time: int
    address: int
    verb: int
    code: int
    x: int


class Model:
    def __init__(self):
        self.points = defaultdict(dict)
        """By address and x: the y, and the day on which it was published."""
        self.deleted = set()
        """The address, x and y of points that may still show while their deletion is under way."""
        self.stream, self.purges, self.audit, self.records = [], [], [], []
        self.retention = {None: (1_000_000, None)}
        """Days and cap, by Group; the defaults under None."""
        self.seq = self.time = 0
        self.mqtt_message_count = self.forwarded_batch_count = 0

    def _start_record(self, wall_time, op_count):
        self.time = wall_time if self.time - wall_time >= MINUTE else max(wall_time, self.time + 1)
        self.records.append((self.seq, self.time, _MAX_OTHER_BYTES + _MAX_BYTES_PER_OP * op_count))

    def _take_seqs(self, count, last_seq):
        assert last_seq - count >= self.seq, "a seq was used twice"
        self.seq = last_seq
        return range(last_seq - count + 1, last_seq + 1)

    def _stamp_pubs(self, pubs):
        start, earlier = self.time, Counter()
        for pub in pubs:
            if pub.x != NO_X:
                yield pub
            elif get_x_digit(pub.address) == SNS:
                yield pub._replace(x=start + earlier[pub.address])
                self.time = max(self.time, start + earlier[pub.address])
                earlier[pub.address] += 1
            else:
                yield pub._replace(x=start - start % get_dtype(pub.address).x.precision_ns)

    def publish(self, pubs, wall_time, last_seq):
        """Return the pubs with their x."""
        self._start_record(wall_time, len(pubs))
        pubs = list(self._stamp_pubs(pubs))
        stored = sorted((pub for pub in pubs if pub.is_allowed), key=lambda pub: get_group(pub.address))
        for seq, (address, x, y, _) in zip(self._take_seqs(len(stored), last_seq), stored, strict=True):
            self.points[address][x] = (y, self.time // DAY)
            self.stream.append((seq, address, x, y))
        self._log_pubs([pub for pub in pubs if pub.ack or not pub.is_allowed], 0)
        return pubs

    def reject_pubs(self, pubs, wall_time):
        self._start_record(wall_time, len(pubs))
        self._log_pubs(pubs, ErrorCode.INTERNAL)

    def _log_pubs(self, pubs, code):
        for pub in pubs:
            self.audit.append(
                AuditEntry(self.time, pub.address, OpType.PUB, code if pub.is_allowed else ErrorCode.FORBIDDEN, pub.x)
            )

    def _delete_points(self, matches):
        self.deleted.update((address, x, self.points[address].pop(x)[0]) for address, x in matches)
        return len(matches)

    def purge(self, group, tag, bounds, max_deleted, wall_time, seq):
        """Return the count of deleted points, or None if `max_deleted` rejects the purge."""
        self._start_record(wall_time, 1)
        self.purges.append((self._take_seqs(1, seq)[0], group))
        self.audit.append(AuditEntry(self.time, make_address(group, tag or 0), OpType.PURGE, 0, NO_X))
        matches = []
        for address, series in self.points.items():
            is_target = get_group(address) == group and tag in (None, get_tag(address))
            if is_target and bounds.is_time in (None, get_dtype(address).x.is_time):
                matches += [(address, x) for x in series if bounds.first_x <= x <= bounds.last_x]
        if max_deleted is None or len(matches) <= max_deleted:
            return self._delete_points(matches)
        self.audit[-1] = self.audit[-1]._replace(code=ERROR_CODES.index("conflict"))
        return None

    def reject_purge(self, group, tag, wall_time):
        self._start_record(wall_time, 1)
        self.audit.append(AuditEntry(self.time, make_address(group, tag or 0), OpType.PURGE, ErrorCode.INTERNAL, NO_X))

    def _get_retention(self, group):
        return self.retention.get(group, self.retention[None])

    def sweep(self, wall_time):
        self._start_record(wall_time, 0)
        today, matches = wall_time // DAY, []
        for group in {get_group(address) for address in self.points}:
            days, cap = self._get_retention(group)
            newest_first = sorted(
                (
                    (min(day, today), not get_dtype(address).x.is_time, x, address)
                    for address, series in self.points.items()
                    if get_group(address) == group
                    for x, (_, day) in series.items()
                ),
                reverse=True,
            )
            for index, (day, _, x, address) in enumerate(newest_first):
                if today > day + days or (cap is not None and index >= cap):
                    matches.append((address, x))
        self.audit = [
            entry
            for entry in self.audit
            if today <= entry.time // DAY + self._get_retention(get_group(entry.address))[0]
        ]
        return self._delete_points(matches)

    def list_points(self, address):
        return sorted((x, y) for x, (y, _) in self.points[address].items())

    def list_audit_entries(self):
        """Return them newest first."""
        return sorted(self.audit, key=lambda entry: (entry.time, get_group(entry.address)))[::-1]

    def can_resume(self, cursor, group):
        was_issued = cursor == 0 or any(cursor == entry[0] for entry in (*self.stream, *self.purges))
        return was_issued and not any(seq > cursor and purged == group for seq, purged in self.purges)

    def is_certainly_in_window(self, cursor, window_bytes, max_wall_time):
        """Count the cursor's own record too, and more bytes than any record takes."""
        start = max((index for index, record in enumerate(self.records) if record[0] < cursor), default=0)
        since = self.records[start:]
        is_recent = all(max_wall_time - time <= DAY for _, time, _ in since)
        return cursor == self.seq or (is_recent and sum(size for _, _, size in since) <= window_bytes)
