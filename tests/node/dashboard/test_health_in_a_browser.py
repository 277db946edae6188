"""Each unhealthy state, as Chromium shows it. Starting it is slow, so a test covers several."""

from playwright.async_api import expect

from piecework import AsyncAutomations
from piecework.node.dashboard import sources
from tests.node.dashboard.pages import (
    PHONE,
    assert_fits_a_phone,
    needs_chromium,
    opened,
    paying,
)
from tests.support import eventually
from tests.support.contracts import counting

pytestmark = needs_chromium

RED, AMBER, GREEN, GREY = "#dd6650", "#e3a13a", "#2f9e86", "#949a98"
_REFRESH_SOONER = """{
  const later = setTimeout;
  window.setTimeout = (act, ms) => later(act, ms == 2000 ? 150 : ms);
}"""


async def shows(element, text, colour):
    await expect(element).to_contain_text(text)
    await expect(element).to_have_css("--tone", colour)


async def test_an_empty_relayer_a_stopped_chain_and_a_stopped_node_are_said(
    tabs, node, chain, monkeypatch
):
    relayer = chain.wallet("relayer").address
    await chain.set_coin(relayer, 5 * 10**14)
    monkeypatch.setattr(sources, "SAMPLE_EVERY_SECS", 0.002)
    await node.restart()
    await eventually(lambda: "relayer_funds" in [c.code for c in node.inner.probe.check().causes])
    await tabs.grant_permissions(["clipboard-read", "clipboard-write"])
    await tabs.add_init_script(_REFRESH_SOONER)
    page = await opened(tabs, "/")
    indexer, sender = page.locator("#indexer .badge"), page.locator("#relayer .badge")
    await shows(sender, "Needs funds", RED)
    await shows(page.locator("#notice-relayer_funds"), f"native currency to {relayer}", RED)
    await expect(page.locator("#relayer")).to_contain_text("0.0005")
    await page.locator("#relayer").get_by_role("button", name="Copy").press("Enter")
    await expect(page.locator("#spoken")).to_have_text("Copied")
    assert await page.evaluate("navigator.clipboard.readText()") == relayer

    await chain.set_coin(relayer, 10**20)
    await shows(sender, "Ready", GREEN)
    await expect(page.locator("main .banner")).to_have_count(0)
    lines = "[...document.querySelectorAll('.trace polyline')]"
    whole = f"{lines}.filter(line => line.points.length > {sources.SAMPLES}).length == 2"
    await eventually(lambda: page.evaluate(whole))

    # A development chain may rest, and any other makes blocks.
    follower = node.inner.leader.follower
    follower._development, follower._stall_after = False, 0
    await shows(indexer, "The chain has stopped", RED)
    await shows(sender, "Waiting", AMBER)
    await expect(page.locator("main")).not_to_contain_text("0 blocks")

    await node.stop()
    await shows(page.locator("#offline .banner"), "The node is not answering", RED)
    await expect(page.locator("#offline")).to_be_visible()
    await shows(indexer, "Not known", GREY)
    await shows(sender, "Not known", GREY)
    await node.start()
    await shows(indexer, "In sync", GREEN)
    await expect(page.locator("#offline")).to_be_hidden()


async def test_an_automations_cause_is_the_command_lines_and_shows_in_the_list(
    tabs, node, chain, owner, counter
):
    await node.restart(coin_price=3_000)
    usdc, twice = (
        chain.deployment.contracts.usdc,
        {"runs": 2, "when": "runs < 9", "on_failure": "fail"},
    )
    await owner.create(counting(counter, reward="0.001"))
    await owner.create(paying(usdc, "5e6", fund=[{"token": usdc, "amount": "1"}], **twice))
    await owner.create(counting(counter, stop_when="runs == 0", **twice))
    await owner.create(counting(counter, **twice, calls=[{"to": usdc, "function": "pause()"}]))
    await owner.create(counting(counter))
    await owner.pause(5)
    for _ in range(2):
        await owner.execute(4)
    await chain.advance(200)
    await node.sync()

    expected = [
        ("Underfunded", RED, "its reward of 0.001 is below the gas"),
        ("Failing", RED, f"holds 1 of the token {usdc}, and a run needs 5"),
        ("Expiring", AMBER, "its stop_when holds"),
        ("Every run failed", RED, "its last 2 runs failed (call 1: "),
        ("Paused", GREY, "its owner paused it"),
    ]
    page = await tabs.new_page()
    await page.set_viewport_size(PHONE)
    async with AsyncAutomations(node.deployment, coin_price="3000") as command_line:
        for number, (label, colour, cause) in enumerate(expected, 1):
            await page.goto(f"/automations/{number}")
            await shows(page.locator("#verdict"), cause, colour)
            await shows(page.locator("#status"), label, colour)
            await assert_fits_a_phone(page)
            if number > 1:  # That one's cause has the time at which it was asked.
                said = (await command_line.get(number)).health_cause.replace("`", "")
                said = said.removeprefix("it has ended: ")
                await expect(page.locator("#verdict")).to_have_text(f"{label}: {said}.")

    await page.goto("/automations")
    for number, (label, colour, _) in enumerate(expected, 1):
        await shows(page.locator(f"#automation-{number} .dot"), label, colour)
    await assert_fits_a_phone(page)

    await page.get_by_role("searchbox").fill("#4")
    await page.get_by_role("searchbox").press("Enter")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.go_back()
    await expect(page.locator("tbody tr")).to_have_count(5)
    await expect(page.get_by_role("searchbox")).to_have_value("")

    # `tabs` fails if this asks any other host, or breaks the policy.
    await page.get_by_role("link", name="API reference").click()
    await page.get_by_text("/readyz", exact=True).click()
    await expect(page.get_by_role("button", name="Try it out")).to_be_visible()
