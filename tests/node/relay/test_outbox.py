"""An operation's id, by which a repeated request finds it in the outbox."""

import hashlib

from sqlalchemy import update

from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.tables import outbox
from tests.node.relay.test_batcher import sent_by_relayer, until_pending, until_state
from tests.support import eventually
from tests.support.writes import WritePath


def test_an_id_has_a_fixed_format_that_survives_being_stored():
    expected = hashlib.sha256(b'["operation/1","post",[[1,"ab"],"0x01"]]').hexdigest()
    assert Operation("post", ((1, b"\xab"), "0x01")).id == expected
    assert Operation("post", [[1, b"\xab"], "0x01"]).id == expected


async def test_a_repeat_finds_an_operation_that_an_earlier_release_queued(node, chain, customer):
    parts, order, before = WritePath(node), await customer.order(), await sent_by_relayer(chain)
    await node.restart(receipt_timeout_secs=0.1)
    await chain.automine(False)
    assert (await customer.submit(order)).status_code == 504
    await until_pending(chain)
    await parts.database.write(lambda db: db.execute(update(outbox).values(id="as 0.2.0 had it")))

    await node.restart(receipt_timeout_secs=0.1)
    assert "keeps trying" in (await customer.submit(order)).json()["error"]["message"]
    assert list(parts.outbox.pending) == ["as 0.2.0 had it"]
    await chain.mine()
    await until_state(node, order.job_id, 0)
    await eventually(lambda: parts.outbox.queued == 0)
    assert await sent_by_relayer(chain, "pending") == before + 1
