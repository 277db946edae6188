"""Reading the dashboard's pages, and putting things on chain for them to show."""

import csv
import io
import os
import re
from html.parser import HTMLParser

import pytest

from tests.support import eventually
from tests.support.browser import find_chromium
from tests.support.node import DAY, EMBEDDER, HOUR, ok

HOSTILE = '=1+1<img src=x onerror="window.ran=1">\u202egnp.exe<script>window.ran=1</script>'
SHOWN_AS = HOSTILE.replace("\u202e", "\ufffd")

PAYEE = "0x" + "b0" * 20
PHONE = {"width": 360, "height": 640}

needs_chromium = pytest.mark.skipif(
    not find_chromium() and os.environ.get("CI") != "true", reason="Chromium is not on PATH"
)

# Each reason why a phone's reader would miss something, with the element's text.
_PHONE_FAULTS = """() => [
  ...(document.documentElement.scrollWidth > innerWidth ? ["the page is too wide"] : []),
  ...[...document.querySelectorAll("main td")]
    .filter(cell => cell.textContent.trim() && !cell.checkVisibility())
    .map(cell => `hidden: ${cell.textContent}`),
  ...[...document.querySelectorAll("main .unbroken")]
    .filter(each => each.offsetHeight > 2 * parseFloat(getComputedStyle(each).fontSize))
    .map(each => `broken: ${each.textContent}`),
]"""
_VOID = ("meta", "link", "img", "input")


class Page(HTMLParser):
    """`page["an-id"]` is that element's text, without the titles inside its plots."""

    def __init__(self, html):
        super().__init__()
        self.html, self.texts, self.next = html, {}, None
        self._open = []
        self.feed(html)

    def __getitem__(self, element_id):
        return " ".join(" ".join(self.texts[element_id]).split())

    def ids(self, prefix):
        return [name.removeprefix(prefix) for name in self.texts if name.startswith(prefix)]

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if attrs.get("rel") == "next":
            self.next = attrs["href"]
        if tag not in _VOID:
            self._open.append((tag, self.texts.setdefault(attrs.get("id") or "", [])))

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag

    def handle_data(self, data):
        if self._open and self._open[-1][0] != "title":
            for _, text in self._open:
                text.append(data)


async def visit(node, path, status=200):
    async def has_the_chains_time():
        return await node.clock.now() >= now - 1

    now = await node.chain.now()
    await node.sync()
    await eventually(has_the_chains_time)
    response = await node.http.get(path)
    assert response.status_code == status, response.text
    return Page(response.text)


async def exported(node, path):
    response = await node.http.get(path)
    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    assert response.content.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"))))


async def opened(tabs, path):
    page = await tabs.new_page()
    await page.goto(path)
    await page.evaluate("window.neverReloaded = true")
    return page


async def assert_fits_a_phone(page):
    assert await page.evaluate(_PHONE_FAULTS) == [], page.url


def numbers_in(text):
    return [int(digits.replace(",", "")) for digits in re.findall(r"\d[\d,]*", text)]


def paying(token, amount, **keys):
    call = {"to": token, "function": "transfer(address,uint256)", "args": [PAYEE, amount]}
    return {"duration": "1d", "reward": "0.01", "calls": [call]} | keys


async def post_directly(customer, location=b"anywhere", **terms):
    """With no relayer involved."""
    order = await customer.order(located=False, designated=0, **terms)
    signed = ((*order.order.values, location), order.owner, order.signature, order.auth_sig)
    await customer.node.curate("job_registry", "post", *signed)
    return order.job_id


async def one_of_each_outcome(node, customer, provider):
    """The jobs' ids by outcome. Only the open one is the embedder's."""
    early = ("settled", "failed", "reclaimed", "cancelled", "expired")
    orders = {outcome: await customer.order() for outcome in early}
    orders["claimed"] = await customer.order(sla_secs=DAY)
    orders["open"] = await customer.order(model_id=EMBEDDER, expires_in=5 * HOUR)
    await customer.send_many(orders.values())
    ids = {outcome: order.job_id for outcome, order in orders.items()}
    claimed = ("settled", "failed", "reclaimed", "claimed")
    await provider.send_many([await provider.claim_op(ids[outcome]) for outcome in claimed])
    await provider.settle(ids["settled"], completion_tok=200)
    await provider.fail(ids["failed"], fail_code="kept_off_chain")
    ok(await customer.cancel(ids["cancelled"]))
    await node.chain.advance(HOUR + 600)
    await node.curate("job_registry", "reclaim", ids["reclaimed"])
    return ids
