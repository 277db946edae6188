"""A node that nothing checks must be on loopback, or trusted in so many words."""

import pytest

from piecework import AsyncClient, Client, InvalidInput
from piecework.client.settings import resolve_config

KEY = bytes(range(1, 33))
REMOTE = "https://node.example"


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    "url",
    [REMOTE, "http://192.0.2.1:8402", "http://localhost.example", "http://127.0.0.1@node.example"],
)
def test_a_lone_url_off_loopback_is_an_error(kind, url):
    for options in ({}, {"trust_node": "false"}):
        with pytest.raises(InvalidInput, match=r"read your input.*trust_node=True"):
            kind(node_url=url, key=KEY, **options)


@pytest.mark.parametrize("url", ["http://127.0.0.1:8402", "http://[::1]:1", "http://LOCALHOST"])
def test_a_lone_url_on_loopback_needs_no_word(url):
    assert resolve_config(None, {"node_url": url, "key": KEY}).node_url == url


async def test_a_deployment_or_the_callers_word_admits_any_node(chain):
    options = {"node_url": REMOTE, "key": KEY}
    assert resolve_config(None, options | {"trust_node": True}).deployment is None
    assert resolve_config(chain.deployment, options).deployment == chain.deployment
