"""How a forward stores its held addresses."""

import asyncio
import time
from contextlib import closing
from unittest.mock import patch

from metric_broker.broker.auth.credentials import Credentials
from metric_broker.forwarding.administration import add_forward, remove_forward
from metric_broker.forwarding.progress import ProgressTracker
from metric_broker.model.addresses import FULL_RANGE
from metric_broker.store.database.data_directory import DataDirectory
from metric_broker.store.forwarding import state
from metric_broker.store.forwarding.documents import FORWARDS
from metric_broker.store.store import Store


def test_a_change_of_held_addresses_writes_only_their_groups(tmp_path):
    with closing(DataDirectory(tmp_path).open_database()) as database, asyncio.Runner() as runner:
        store = Store(database, time.time_ns, 0)
        Credentials(store.registry).create_domain("site")
        add_forward(store.registry, "site", "centre", "http://centre.invalid", "key", "default", FULL_RANGE)
        domain_store = store.get_domain_store("site")
        arguments = store, domain_store, database, "centre", domain_store.domain.get_documents(FORWARDS)["centre"].id
        tracker = ProgressTracker(*arguments)
        runner.run(tracker.save(held={0x3_0001: "a", 0x1_0001: "b", 0x1_0002: "c", 0x2_0001: "d"}))
        with patch.object(state, "insert_rows", wraps=state.insert_rows) as insert_rows:
            runner.run(tracker.save(held={0x1_0000: "e"}, released=[0x1_0002, 0x2_0001]))
        assert [row[2] for row in insert_rows.call_args.args[2]] == ["held 0001", "held 0002"]
        for checked in (tracker, ProgressTracker(*arguments)):
            assert dict(checked.list_held()) == {0x1_0000: "e", 0x1_0001: "b", 0x3_0001: "a"}
            assert checked.held_addresses.tolist() == [0x1_0000, 0x1_0001, 0x3_0001]

        remove_forward(store.registry, "site", "centre")
        runner.run(tracker.save(held={0x4_0001: "f"}))
        assert database.query("SELECT * FROM forward_states") == []
