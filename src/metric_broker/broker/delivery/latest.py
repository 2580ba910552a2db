"""The initial points of a subscription with `since: "latest"`."""

import numpy as np

from metric_broker.broker.delivery.subscriber import GROUP_SUBSCRIPTION_FLAG, ResumeRequest, get_subscription_group
from metric_broker.model.addresses import Ranges, Selection
from metric_broker.model.batch import Ops, allocate_ops, count_up_to
from metric_broker.model.errors import CorruptionError
from metric_broker.model.ops import OpType
from metric_broker.store.deletions import Purge
from metric_broker.store.domain_store import DomainStore


def read_initial_points(domain_store: DomainStore, request: ResumeRequest, unapplied_points: Ops) -> Ops | None:
    """Return each subscribed series' latest point as of `request.start_seq`.

    Return None if a pending purge or corruption makes the result uncertain.
    """
    groups = set(map(get_subscription_group, request.subscription_keys))
    if any(
        isinstance(job.deletion, Purge) and job.deletion.group in groups for job in domain_store.get_pending_deletions()
    ):
        return None
    newer_points = unapplied_points[: count_up_to(unapplied_points, request.start_seq)]
    subscribed_groups = {
        get_subscription_group(key) for key in request.subscription_keys if key & GROUP_SUBSCRIPTION_FLAG
    }
    addresses = sorted(key for key in request.subscription_keys if get_subscription_group(key) not in subscribed_groups)
    selections: list[Selection | np.ndarray] = [np.array(addresses, np.int64)]
    if subscribed_groups:
        selections.append(Selection(Ranges.from_spans((group, group) for group in subscribed_groups)))
    try:
        results = [domain_store.reader.read_latest(selection, newer_points) for selection in selections]
    except CorruptionError:
        return None
    points = allocate_ops(sum(len(result.addresses) for result in results))
    points["address"] = np.concatenate([result.addresses for result in results])
    points["x"] = np.concatenate([result.x for result in results])
    points["y"] = np.concatenate([result.y for result in results])
    points["op_type"], points["seq"] = OpType.PUB, request.start_seq
    return points.take(points["address"].argsort())
