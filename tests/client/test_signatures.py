"""Notebooks and editors read the client's signatures while its heavy libraries are not yet imported."""

import inspect

import pytest

from metric_broker.client import AsyncClient, Client
from metric_broker.client.answer import Answer


@pytest.mark.parametrize("public", [Client, AsyncClient, Answer])
def test_every_public_method_has_a_readable_signature(public):
    methods = [entry for name, entry in inspect.getmembers(public, inspect.isfunction) if not name.startswith("_")]
    assert methods and all(inspect.signature(method).parameters for method in methods)
