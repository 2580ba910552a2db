"""Which texts can be stored as the states of a Tag."""

import re

from metric_broker.model import limits

TEXT_STATE_DTYPE = "cts_d16"

_TIMESTAMP = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[T ,]+\d\d?:\d\d[-+\d:., A-Z]*")


def get_text_error(text: str) -> str | None:
    """Return why `text` cannot be a state, or None if it can."""
    if len(text) > limits.TEXT_STATE_CHARACTERS:
        return f"a text has {len(text)} characters, and the max is {limits.TEXT_STATE_CHARACTERS}"
    # Each timestamp occurs once, so they would only use up the Tag's states.
    return "a text is a timestamp" if _TIMESTAMP.fullmatch(text) else None


def is_storable_text(text: str) -> bool:
    return get_text_error(text) is None
