"""What a keeper shows on its metrics port, and how it stops."""

from piecework.keeper import loop
from tests.keeper.scene import REWARD, soon
from tests.runtime.scraping import coin_of, watching


async def test_the_metrics_agree_with_the_chain(scene, chain):
    await scene.create(**scene.when_price_below(1))
    before = await coin_of(chain, scene.wallet.address)
    async with scene.keeper() as keeper, watching(keeper) as port:
        await scene.reaches(await scene.create())
        await port.shows("keeper_lines_total run done", 1)
        await scene.says("Collected")
        await port.shows("token_balance wallet", REWARD)
        head = int(await chain.rpc.call("eth_blockNumber"), 16)
        seen = await port.shows("indexed_block", head)

    coin = await coin_of(chain, scene.wallet.address)
    assert seen[f"coin_spent_wei_total {scene.wallet.address}"] == float(before - coin)
    assert seen[f"coin_balance_wei {scene.wallet.address}"] == float(coin)
    assert seen["keeper_earned_tokens_total"] == REWARD
    assert (seen["keeper_automations"], seen["lag_blocks"]) == (1, 0)
    assert seen["keeper_lines_total run refused"] == 0


async def test_a_keeper_is_ready_only_while_it_could_run_a_job(scene, chain, proxy):
    async with scene.keeper(rpc_url=proxy.url) as keeper, watching(keeper) as port:
        await port.turns("ready")
        proxy.down = True
        await port.turns("chain_unreachable")
        assert not any(name.startswith("coin_balance") for name in await port.scrape())
        proxy.heal()
        await chain.rpc.call("anvil_setBalance", scene.wallet.address, hex(10**9))
        await port.turns("no_funds")
        await chain.rpc.call("anvil_setBalance", scene.wallet.address, hex(10**18))
        await port.turns("ready")


async def test_stopping_waits_for_what_was_sent_and_sends_no_more(scene, chain, monkeypatch):
    monkeypatch.setattr(loop, "DRAIN_SECS", 60)
    job_id = await scene.create(**scene.when_price_below(90))
    async with scene.keeper() as keeper:
        await scene.says("its condition is false")
        await scene.quietly_set_price(80)
        await soon(scene.pool)
        keeper.stop()
        await scene.says("Stopping")
        assert await keeper.readiness() == "stopping"
        await chain.mine()
    assert scene.said(f"Ran automation {job_id}")
    assert (await scene.sent_by(scene.wallet), await scene.pool()) == (1, 0)
