"""Acts out a day on a development chain, and takes the README's picture of the dashboard.

Run it from the repository's root, with Chromium on PATH: python -m scripts.screenshot
"""

import asyncio
import math
import random
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from piecework import AsyncAutomations
from piecework.chain.rpc.client import Rpc
from piecework.devnet.chain import dev_chain
from piecework.protocol.wire.ops import CancelOp, ReclaimOp
from tests.support.browser import chromium
from tests.support.chain import Chain
from tests.support.contracts import deploy
from tests.support.node import CHAT, DAY, EMBEDDER, HOUR, NodeUnderTest, ScriptedProvider

PICTURE = Path("docs/images/dashboard.png")
HALF_HOURS = 48
PRICES = [(1_200_000, 4_800_000), (900_000, 3_600_000), (1_500_000, 4_000_000)]


class Day:
    """Three providers, four clients, two keepers and some automations, by the half hour."""

    def __init__(self, node: NodeUnderTest, closing: AsyncExitStack) -> None:
        self.node, self.chain, self.closing = node, node.chain, closing
        self.dice = random.Random(7)
        self.abandoned: list[tuple[int, str]] = []

    async def act(self) -> None:
        await self.open_the_market()
        await self.create_automations()
        midnight = (await self.chain.now() // DAY + 1) * DAY
        for period in range(HALF_HOURS):
            await self.chain.advance(midnight + period * 1_800 + 60 - await self.chain.now())
            await self.run_automations(period)
            await self.reclaim(period)
            busy = 0.55 - 0.45 * math.cos(2 * math.pi * (period - 7) / 44)
            for _ in range(2):
                await self.trade(round(10 + 26 * busy * self.dice.uniform(0.7, 1.2)), period)
        await self.providers[0].send_many(
            [await self.providers[0].claim_op(job_id) for job_id in await self.post(9, 0)]
        )
        await self.post(3, 1)

    async def open_the_market(self) -> None:
        first = ScriptedProvider(self.node, self.chain.wallet("provider"))
        self.providers = [await first.open_shop(*PRICES[0])]
        for rate_in, rate_out in PRICES[1:]:
            self.providers.append(await self.node.new_provider(rate_in=rate_in, rate_out=rate_out))
        self.clients = [await self.node.new_customer(10**10) for _ in range(4)]

    async def create_automations(self) -> None:
        self.feed = await deploy(self.chain, "PriceFeed", 3_120 * 10**8)
        self.vault = await deploy(self.chain, "Counter")
        self.keepers = []
        for _ in range(2):
            wallet = await self.chain.new_wallet(10**9, coin=True)
            keeper = AsyncAutomations(self.node.deployment, key=wallet)
            self.keepers.append(await self.closing.enter_async_context(keeper))
        owner = await self.closing.enter_async_context(AsyncAutomations(self.node.deployment))
        price = {"read": self.feed.address, "function": "latestAnswer()(int256)"}
        updated = {"read": self.feed.address, "function": "updatedAt()(uint256)"}
        call = {"to": self.vault.address, "function": "increment()"}
        for job in (
            {
                "name": "Harvest the vault",
                "description": "Compounds rewards every hour, while the price holds up.",
                "labels": ["yield"],
                "every": "1h",
                "runs": 200,
                "on_failure": "fail",
                "max_failures": 5,
                "vars": {"price": price, "harvests": {"start": 0, "on_success": "harvests + 1"}},
                "when": "price > 2000e8 and harvests < 150",
            },
            {
                "name": "Stop-loss",
                "labels": ["trading"],
                "vars": {"price": price, "updated": updated},
                "when": "price > 0 and price <= 2500e8 and now <= updated + 172800",
            },
            {"name": "Payroll", "labels": ["operations"], "cron": "0 9 1 * *", "runs": 2},
            {"name": "Claim the airdrop"},
        ):
            await owner.create({"duration": "90d", "reward": "0.05", "calls": [call]} | job)
        await self.keepers[0].execute(4)

    async def run_automations(self, period: int) -> None:
        if period in (40, 43):
            await self.vault.send("setBroken", period == 40)
        if (await self.keepers[0].check(1)).runnable:
            await self.dice.choices(self.keepers, [2, 1])[0].execute(1)

    async def post(self, count: int, provider: int) -> list[str]:
        self.client, dice = self.dice.choice(self.clients), self.dice
        (rate_in, rate_out), orders = PRICES[provider], []
        for _ in range(count):
            is_chat = dice.random() < 0.7
            order = await self.client.order(
                model_id=CHAT if is_chat else EMBEDDER,
                designated=provider + 1,
                rate_in=rate_in,
                rate_out=rate_out * is_chat,
                units_in=dice.randrange(20_000, 200_000),
                units_out=16_000 * is_chat,
                expires_in=HOUR,
            )
            orders.append(order)
        await self.client.send_many(orders)
        return [order.job_id for order in orders]

    async def trade(self, count: int, period: int) -> None:
        provider, dice = self.dice.choices(self.providers, [5, 4, 2])[0], self.dice
        job_ids = await self.post(count, provider.id - 1)
        if dice.random() < 0.35:
            job_id, now = job_ids.pop(), await self.chain.now()
            signature = self.client.wallet.sign(self.client.domains.cancel(job_id, now))
            await provider.send_many([CancelOp(job_id=job_id, issued_at=now, signature=signature)])
        if dice.random() < 0.3:
            job_ids = job_ids[dice.randint(1, 3) :]  # These are left to expire.
        await provider.send_many([await provider.claim_op(job_id) for job_id in job_ids])
        if dice.random() < 0.1:
            self.abandoned.append((period, job_ids.pop()))
        if handed_back := 5 if period in (29, 30) else int(dice.random() < 0.2):
            await provider.send_many([await provider.fail_op(j) for j in job_ids[:handed_back]])
        await self.chain.advance(round(dice.lognormvariate(3, 1.1)) % 600, mine=False)
        settles = [
            await provider.settle_op(job_id, job_id.encode(), dice.randrange(500, 9_000))
            for job_id in job_ids[handed_back:]
        ]
        await provider.send_many(settles)

    async def reclaim(self, period: int) -> None:
        while self.abandoned and self.abandoned[0][0] + 3 <= period:
            await self.providers[0].send_many([ReclaimOp(job_id=self.abandoned.pop(0)[1])])


async def staged(closing: AsyncExitStack) -> NodeUnderTest:
    folder = Path(closing.enter_context(tempfile.TemporaryDirectory()))
    deployment = await closing.enter_async_context(dev_chain(None, node_url="http://127.0.0.1:0"))
    rpc = await closing.enter_async_context(Rpc(deployment.rpc_url))
    node = NodeUnderTest(Chain(deployment, rpc), folder / "node")
    await node.start()
    closing.push_async_callback(node.http.aclose)
    closing.push_async_callback(node.stop)
    await Day(node, closing).act()
    return node


async def photograph(url: str) -> None:
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 1216, "height": 860})
        await page.goto(url)
        figures = await page.locator("#figures").bounding_box()
        frame = {"x": 0, "y": 0, "width": 1216, "height": figures["y"] + figures["height"] + 15}
        await page.screenshot(path=PICTURE, clip=frame, full_page=True)


async def main() -> None:
    print("Acting out a day. This takes a minute or two.")
    async with AsyncExitStack() as closing:
        await photograph((await staged(closing)).url)
    print(f"Saved {PICTURE}.")


if __name__ == "__main__":
    asyncio.run(main())
