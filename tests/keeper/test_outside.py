"""Outside values, from a server of the test's own on loopback."""

import asyncio
import contextlib
import gzip
import json
from dataclasses import replace

import pytest
from aiohttp import web

from piecework.automation.fetching import LARGEST_DOCUMENT, Fetcher, NoValue, parse_exactly
from piecework.automation.outside_values import encode, pick
from piecework.conditions import Type
from piecework.protocol.errors import InvalidInput

BIG = 2**200 + 1


class Api:
    def __init__(self):
        self.body = b'{"price": 1}'
        self.asked = []
        self.closing = asyncio.Event()

    async def answer(self, request):
        self.asked.append(request.path)
        match request.path:
            case "/slow":
                await self.closing.wait()
            case "/moved":
                raise web.HTTPFound("/")
            case "/huge":
                return web.Response(body=b"1" + b" " * LARGEST_DOCUMENT)
            case "/packed":
                return web.Response(body=gzip.compress(b"1"), headers={"Content-Encoding": "gzip"})
            case "/deep":
                return web.Response(body=b"[" * 100_000)
        return web.Response(body=self.body)


@pytest.fixture
async def api():
    api = Api()
    runner = web.ServerRunner(web.Server(api.answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    api.host = f"127.0.0.1:{runner.addresses[0][1]}"
    api.url = f"http://{api.host}"
    yield api
    api.closing.set()
    await runner.cleanup()


def outside(scene, url, **changes):
    keys = {"path": "price", "type": "uint", "signer": scene.wallet.address, "max_age": "10m"}
    return {"price": {"url": url, **keys, **changes}}


async def test_a_value_is_fetched_signed_and_reaches_the_call_exactly(scene, chain, api):
    add = {"to": scene.counter.address, "function": "add(uint256)", "args": ["=price"]}
    job_id = await scene.create(vars=outside(scene, api.url), when="price > 1", calls=[add])
    async with scene.keeper(hosts=[api.host]):
        await scene.says(f"Automation {job_id} is not running: its condition is false")
        api.body = b'{"price": %d}' % BIG
        await chain.advance(10, mine=False)
        await scene.reaches(job_id)
    assert await scene.counter.read("count") == BIG


async def test_a_value_that_only_a_call_uses_is_supplied_for_each_run(scene, api):
    add = {"to": scene.counter.address, "function": "add(uint256)", "args": ["=price"]}
    job_id = await scene.create(vars=outside(scene, api.url), runs=2, when="runs < 2", calls=[add])
    async with scene.keeper(hosts=[api.host]):
        await scene.reaches(job_id)
    assert await scene.counter.read("count") == 2


async def test_nothing_is_fetched_from_an_unlisted_host_or_for_another_signer(scene, api):
    ours = await scene.create(vars=outside(scene, api.url), when="price > 0")
    async with scene.keeper():
        await scene.says(f"Automation {ours} is not running", f"--allow-host {api.host}")
    await scene.chain.send(scene.owner, scene.registry.call("deleteJob", ours))
    signer = scene.owner.address
    theirs = await scene.create(vars=outside(scene, api.url, signer=signer), when="price > 0")
    async with scene.keeper(hosts=[api.host]):
        await scene.says(f"Automation {theirs} is not running", f"only {signer} can sign it")
    assert api.asked == []
    assert (await scene.diagnose(theirs, signer=scene.owner, hosts=[api.host])).runnable


async def test_a_slow_url_holds_up_no_other_job(scene, api):
    await scene.create(vars=outside(scene, f"{api.url}/slow"), when="price > 0")
    quick = await scene.create(vars=outside(scene, api.url), when="price > 0")
    # Only a keeper that does not wait can pass.
    async with scene.keeper(hosts=[api.host], fetch_timeout=3_600):
        await scene.reaches(quick)
        await scene.turn()
    assert api.asked.count("/slow") == 1


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/moved", "redirects are not followed"),
        ("/huge", "sent more than"),
        ("/packed", "did not answer with JSON"),
        ("/deep", "did not answer with JSON"),
        ("/slow", "did not answer within"),
    ],
)
async def test_a_fetch_is_bounded(api, path, cause):
    fetcher = Fetcher([api.host], timeout=0.05 if path == "/slow" else 60)
    async with contextlib.aclosing(fetcher):
        with pytest.raises(NoValue, match=cause):
            await fetcher.fetch(api.url + path)
    assert "/" not in api.asked


async def test_a_listed_host_is_that_host_on_that_port_and_no_lookalike(api):
    cases = [
        ("127.0.0.1", api.url),
        ("api.example.com", f"http://api.example.com@{api.host}/"),
        ("api.example.com", f"{api.url}/api.example.com"),
        (api.host, f"ftp://{api.host}/"),
    ]
    for listed, url in cases:
        async with contextlib.aclosing(Fetcher([listed])) as fetcher:
            with pytest.raises(NoValue, match=r"not listed|not an http"):
                await fetcher.fetch(url)
    assert api.asked == []


async def test_callers_at_one_time_share_a_request(api):
    async with contextlib.aclosing(Fetcher([api.host])) as fetcher:
        documents = await asyncio.gather(*(fetcher.fetch(api.url) for _ in range(5)))
    assert (documents, api.asked) == ([{"price": 1}] * 5, ["/"])


@pytest.mark.parametrize("text", ["https://a.example/v1", "*.example.com", "", "a.example:port"])
def test_a_host_is_listed_bare(text):
    with pytest.raises(InvalidInput, match="A host is listed as"):
        Fetcher([text])


def parsed(text):
    return parse_exactly(text.encode())


def test_nesting_is_bounded_and_brackets_in_strings_do_not_count():
    assert parsed("\ufeff" + "[" * 100 + '"\\"[["' + "]" * 100)
    with pytest.raises(ValueError, match="too deeply"):
        parsed("[" * 101 + "]" * 101)


@pytest.mark.parametrize(
    ("text", "kind", "word"),
    [
        ("0.1", Type.DECIMAL, 10**17),
        (
            '"1234567890123456789.000000000000000001"',
            Type.DECIMAL,
            1234567890123456789 * 10**18 + 1,
        ),
        ("-0.0000000000000000019", Type.DECIMAL, 2**256 - 1),
        ("4000e6", Type.UINT, 4_000_000_000),
        (str(2**256 - 1), Type.UINT, 2**256 - 1),
        (str(-(2**255)), Type.INT, 2**255),
        ("true", Type.BOOL, 1),
        (f'"0x{"0" * 39}1"', Type.ADDRESS, 1),
    ],
)
def test_a_value_is_exact(text, kind, word):
    assert encode(parsed(text), kind) == word.to_bytes(32)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        *((text, Type.UINT) for text in ("1.5", "-1", str(2**256), "1e999999999", "true", '"1_0"')),
        *((text, Type.DECIMAL) for text in ("NaN", "Infinity", "null", "[1]", "1e-999999999")),
        (str(2**255), Type.INT),
        ("1", Type.BOOL),
        ('"\\ud800"', Type.STRING),
        (json.dumps("x" * 513), Type.STRING),
    ],
    ids=lambda each: each[:12],
)
def test_a_value_that_does_not_fit_is_rejected_and_not_bent(text, kind):
    with pytest.raises(NoValue, match="does not fit"):
        encode(parsed(text), kind)


def test_a_path_goes_through_objects_and_lists():
    document = {"data": [{"a.b": 7}]}
    assert pick(document, '$.data[0]["a.b"]') == pick(document, 'data.0["a.b"]') == 7
    for path in ("data[1]", "data.x", "nothing"):
        with pytest.raises(NoValue, match="nothing at its path"):
            pick(document, path)


async def test_a_url_that_its_parser_chokes_on_stops_no_keeper(scene, api):
    sound = await scene.compile(vars=outside(scene, api.url), when="price > 1")
    metadata = sound.metadata.replace(api.url.encode(), b"http://[]@")
    (job_id,) = await scene.submit(scene.creation(replace(sound, metadata=metadata)))
    async with scene.keeper():
        await scene.says(f"Automation {job_id} is not running", "its URL is not valid")
        await scene.turn()


async def test_no_fault_in_fetching_stops_the_keeper(scene, api, monkeypatch):
    async def broken(self, url):
        raise AssertionError(url)

    monkeypatch.setattr(Fetcher, "fetch", broken)
    job_id = await scene.create(vars=outside(scene, api.url), when="price > 1")
    async with scene.keeper(hosts=[api.host]):
        await scene.says(f"Automation {job_id} is not running", "(AssertionError)")
        await scene.turn()
