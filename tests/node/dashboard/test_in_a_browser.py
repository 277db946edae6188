"""The dashboard in Chromium. Starting it is slow, so each test covers a whole visit."""

import pytest
from playwright.async_api import expect

from tests.node.dashboard.pages import (
    HOSTILE,
    PHONE,
    SHOWN_AS,
    assert_fits_a_phone,
    needs_chromium,
    opened,
    post_directly,
)
from tests.support import eventually
from tests.support.contracts import counting

pytestmark = needs_chromium


async def test_a_jobs_whole_life_appears_without_disturbing_the_reader(
    tabs, node, customer, provider
):
    await customer.send_many([await customer.order() for _ in range(20)])
    order = await customer.order()
    overview, listing = await opened(tabs, "/"), await opened(tabs, "/jobs")
    job = await opened(tabs, f"/jobs/{order.job_id}")
    await expect(job.get_by_text("There is no such job")).to_be_visible()
    await listing.get_by_role("searchbox").fill("half typed")
    row = await listing.locator("tbody tr").nth(15).get_attribute("id")
    link = listing.locator(f"#{row} a").first
    await link.focus()
    seen_at = (await link.bounding_box())["y"]
    assert await listing.evaluate("scrollY") > 0

    await customer.submit(order)
    await expect(job.locator(".diagram .here")).to_have_text("Open")
    await expect(job.locator("#clocks")).to_contain_text("Expiry")
    await provider.claim(order.job_id)
    await expect(job.locator(".diagram .here")).to_have_text("Claimed")
    await expect(job.locator("#clocks")).to_contain_text("Deadline")
    await provider.settle(order.job_id, completion_tok=200)
    await expect(job.locator(".diagram .here")).to_have_text("Settled")
    await expect(job.locator("#paid-provider")).to_have_text("0.0005")
    await expect(job.locator("#timeline li")).to_have_count(3)
    await expect(job.locator("#clocks")).to_have_count(0)
    await expect(overview.locator("#outcomes rect.settled")).to_be_visible()
    await expect(overview.locator("#gas rect")).to_have_count(3)
    await expect(listing.locator("tbody tr").first).to_contain_text("Settled")

    await expect(listing.locator("tbody tr")).to_have_count(21)
    await expect(link).to_be_focused()
    await expect(listing.get_by_role("searchbox")).to_have_value("half typed")
    assert (await link.bounding_box())["y"] == pytest.approx(seen_at, abs=50)
    assert [await page.evaluate("neverReloaded") for page in tabs.pages] == [True] * 3

    await job.get_by_role("button", name="Live").click()
    await expect(job.locator("#live")).to_have_text("Paused")
    await node.stop()
    await expect(overview.locator("#live")).to_have_text("Offline")
    await expect(overview.locator("#outcomes")).to_contain_text("Settled 1")


async def test_hostile_text_stays_text_on_a_phone_and_the_keyboard_reaches_everything(
    browser, tabs, node, customer, provider, owner, counter
):
    await node.curate("provider_registry", "registerModel", HOSTILE[:60])
    await provider.publish([(3, 3_600, 2**127, 2**127)])
    job_id = await post_directly(customer, HOSTILE.encode() + b"\xff", model_id=3, rate_in=2**100)
    words = {"name": HOSTILE, "description": "W" * 900, "labels": [HOSTILE[:30]]}
    await owner.create(counting(counter, **words, runs=2, when="runs < 5"))
    await owner.execute(1)
    await node.sync()

    page = await tabs.new_page()
    await page.set_viewport_size(PHONE)
    showing = ("/", "/jobs", f"/jobs/{job_id}", "/automations", "/automations/1")
    for path in ("/keepers", "/providers", "/models", *showing):
        assert (await page.goto(path)).ok
        text = await page.locator("main").text_content()
        assert (SHOWN_AS[:25] in text) == (path != "/keepers"), path
        assert "\u202e" not in await page.content()
        assert await page.locator("main img, main script").count() == 0
        assert await page.evaluate("[window.ran, blocked]") == [None, []]
        await assert_fits_a_phone(page)
    await expect(page.locator("h1 bdi")).to_have_text(SHOWN_AS)

    # Even markup that did get into a page could not run.
    await page.evaluate(
        "document.head.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))"
    )
    await eventually(lambda: page.evaluate("blocked.pop() == 'script-src-elem'"), timeout=60)
    assert await page.evaluate("window.ran") is None

    async def background(scheme):
        await page.emulate_media(color_scheme=scheme)
        return await page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert await background("light") != await background("dark")

    without_scripts = await browser.new_page(base_url=node.url, java_script_enabled=False)
    await search_by_keyboard(without_scripts, job_id)


async def search_by_keyboard(page, job_id):
    async def press(*keys):
        for key in keys:
            await page.keyboard.press(key)

    await page.goto("/jobs")
    await expect(page.locator("#live")).to_be_hidden()
    await press("Tab")
    await expect(page.get_by_text("Skip to the content")).to_be_focused()
    await press("Enter", "Tab", "Tab")
    await expect(page.get_by_role("searchbox")).to_be_focused()
    await page.keyboard.type(job_id[:10])
    await press("Enter")
    await page.wait_for_url(f"**/jobs?q={job_id[:10]}*")
    await press("Tab", "Enter", *["Tab"] * 7)
    await expect(page.locator("tbody a").first).to_be_focused()
    await expect(page.locator("tbody a").first).to_have_css("outline-style", "solid")
    await press("Enter")
    await expect(page.locator("#outcome")).to_have_text("Open")
