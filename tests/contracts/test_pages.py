"""What a page spares, a CID's text and a repeated heading, changes no job."""

import boa
import pytest

from piecework.protocol.ids import cid_from_digest
from tests.contracts.evm import ROOT, now
from tests.contracts.market import ALICE, BOB, SETTLED, TASK

ALPHABET = b"abcdefghijklmnopqrstuvwxyz234567"
HEADING, ROW, AUTH, DIGEST = 49, 49, 64, 32


def page(market):
    """What the last transaction wrote, after the STOP."""
    (creation,) = (child for child in market.jobs.computation.children if child.msg.is_create)
    return boa.env.get_code(creation.msg.storage_address)[1:]


def changed(cid, position, character):
    return cid[:position] + bytes([character]) + cid[position + 1 :]


def settled_in_one_page(market, cids):
    """Each CID is one job's task and its result. Returns the page of results."""
    posts = [market.post_line(taskCid=cid) for cid in cids]
    market.post_many(posts)
    market.batch("claimMany", [market.line("Claim", post.job_id) for post in posts])
    settles = [market.settle_line(post.job_id, cid=post.order.taskCid) for post in posts]
    market.batch("settleMany", settles)
    results = page(market)
    for post in posts:
        job = market.job(post.job_id)
        assert job.taskCid == job.resultCid == post.order.taskCid
    return results


def test_a_cid_of_our_form_is_kept_as_its_digest(market):
    digests = [bytes(32), b"\xff" * 32, bytes(range(32)), bytes(range(224, 256))]
    cids = [cid_from_digest(digest).encode() for digest in digests]
    assert settled_in_one_page(market, cids) == b"".join(digests)


def test_a_cid_that_is_nearly_of_our_form_is_kept_as_it_came(market):
    zeros = cid_from_digest(bytes(32)).encode()
    cids = [
        *(TASK[:-1], TASK + b"a", TASK.upper(), b"a" * 32),
        *(changed(TASK, position, ord("z")) for position in (0, 6)),
        changed(zeros, 7, ord("i")),  # the prefix's last bit
        changed(zeros, 58, ord("b")),  # the padding's bits
        changed(zeros, 58, ord("c")),
        *(changed(TASK, position, ord("1")) for position in (8, 26, 27, 31, 32, 57)),
    ]
    assert settled_in_one_page(market, cids) == b"".join(cids)


def test_of_all_bytes_only_the_alphabet_is_decoded():
    module = (ROOT / "contracts/jobs/cids.vy").read_text()
    harness = """
@external
@pure
def forms(cids: DynArray[Bytes[59], 256]) -> DynArray[uint256, 256]:
    forms: DynArray[uint256, 256] = []
    for cid: Bytes[59] in cids:
        forms.append(self.shorten(cid).form)
    return forms
"""
    source = module.replace("from . import types", "").replace("types.MAX_CID_BYTES", "96")
    with boa.env.anchor():
        forms = boa.loads(source + harness).forms([changed(TASK, 20, n) for n in range(256)])
    assert {n for n, form in enumerate(forms) if form != len(TASK)} == set(ALPHABET)


def test_every_digit_reads_back(market):
    settled_in_one_page(market, [TASK[:start] + ALPHABET + TASK[start + 32 :] for start in (8, 26)])


@pytest.mark.parametrize("size", [1, 94, 95, 96])
def test_a_cid_reads_back_from_a_page_of_any_size(market, size):
    cid = bytes(range(1, size + 1))
    assert settled_in_one_page(market, [cid]) == cid.ljust(95, b"\0")


def test_rows_share_a_heading_wherever_it_is_in_their_page(market):
    lines = [
        market.post_line(),
        market.post_line(BOB),
        market.post_line(slaSecs=1),
        market.post_line(unitsIn=2**32 - 1, unitsOut=1, expiresAt=now() + 5),
        market.post_line(BOB, unitsIn=0),
    ]
    assert market.names(market.post_many(lines)) == [None, None, "SlaNotAllowed", None, None]

    assert len(page(market)) == 2 * HEADING + 4 * (ROW + AUTH + DIGEST)
    for line in (*lines[:2], *lines[3:]):
        job = market.job(line.job_id)._asdict()
        assert job.items() >= {"owner": line.owner, **line.order._asdict()}.items()


def test_rows_that_differ_in_any_term_of_a_heading_share_none(market):
    market.providers.registerModel("second")
    market.token.mint(ALICE.address, 2**60)
    market.deposit(ALICE.address, 10**6)
    differences = [
        *({}, {"modelId": 2}, {"designated": 1}, {"slaSecs": 86_400}, {"rateIn": 1}),
        *({"rateOut": 1}, {"rateIn": 2**40}, {"rateIn": 2**41}, {"kind": "PrepaidOrder"}),
    ]
    lines = [market.post_line(**each) for each in differences * 2]
    market.post_many(lines)
    market.batch("claimMany", [market.line("Claim", line.job_id) for line in lines])
    market.batch("settleMany", [market.settle_line(line.job_id) for line in lines])

    for line in lines:
        job = market.job(line.job_id)._asdict()
        assert job.items() >= {"state": SETTLED, **line.order._asdict()}.items()
        escrow = market.escrow_for(line.order)
        assert market.jobs.escrowOf(line.job_id) == (escrow, 100, not line.authSig)


def test_two_pages_of_one_transaction_share_no_heading(market):
    twice = boa.loads(
        """
@external
def send(target: address, first: Bytes[4096], second: Bytes[4096]):
    raw_call(target, first)
    raw_call(target, second)
"""
    )
    other, first, second = market.post_line(BOB), market.post_line(), market.post_line()
    twice.send(
        market.jobs.address,
        market.jobs.calldata("postMany", *zip(other, first, strict=True)),
        market.jobs.calldata("post", *second),
    )
    assert market.job(second.job_id).owner == ALICE.address
