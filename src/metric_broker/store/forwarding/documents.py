"""The registry documents of forwarding."""

from msgspec import Struct

from metric_broker.model.addresses import Ranges
from metric_broker.store.metadata.documents import DocumentKind


class Forward(Struct, frozen=True):
    id: str
    """Random. It names the progress here and the cursor at the centre, so a forward that is added again starts anew."""
    url: str
    key: str
    """The centre's, in plaintext. It is empty in a backup."""
    remote_domain: str
    groups: Ranges
    synced_day: int | None = None
    """A day on which the forward was up to date, if it has been ever since."""
    held_groups: Ranges = Ranges()
    """The Groups of the addresses that the centre does not accept."""

    def get_unsent_groups(self, today: int) -> Ranges:
        """Return the Groups in which retention could delete a point that has not been sent."""
        # The shortest retention keeps yesterday's points. An older day means that the server was down since.
        is_synced = self.synced_day is not None and self.synced_day >= today - 1
        return self.held_groups if is_synced else self.groups

    def __repr__(self) -> str:
        return f"Forward({self.url})"  # without the key


def get_public_id(forward_id: str) -> str:
    """Return the prefix that stands for a forward where its name and its Domain must not appear."""
    return forward_id[:8]


class Identity(Struct, frozen=True):
    """Identifies a Domain among servers. It is created when the Domain first forwards or receives."""

    id: str


class Route(Struct, frozen=True):
    """How an address gets its points. Both fields are the `Identity` of a Domain."""

    origin: str
    """Where they were published."""
    sender: str
    """The last hop, which is the origin unless forwards are chained."""


class GroupRoutes(Struct, frozen=True):
    routes: list[tuple[Route, bytes]]
    """Each with its Tags, as little-endian 16-bit integers."""


FORWARDS = DocumentKind("forward", Forward)
IDENTITY = DocumentKind("identity", Identity)
ROUTES = DocumentKind("routes", GroupRoutes)
"""By Group, as four hex digits."""
