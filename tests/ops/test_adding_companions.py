"""`piecework deploy` and `doctor` with the companions, on new and on earlier deployments."""

import json

import pytest

from piecework.chain.abi.calls import creation
from piecework.chain.deployment import Deployment
from piecework.chain.proofs.window import HISTORY
from piecework.chain.rpc.client import Rpc
from piecework.ops.deploy.companions import COMPANIONS
from piecework.ops.doctor.companions import COMPANION_CHECKS, check_channels, check_event_trigger
from piecework.ops.doctor.findings import run_check
from piecework.protocol.channels.signing import CANONICAL_COLLECTOR, CANONICAL_ESCROW
from tests.ops.site import CHAIN_ID, new_wallet, said
from tests.support.http import HANG_UP

CANONICAL = (CANONICAL_ESCROW, CANONICAL_COLLECTOR)


@pytest.fixture
def earlier(site, chain):
    """The fields of a file from before channels, with one that only its operator knows."""
    contracts = chain.deployment.contracts.model_dump(mode="json", exclude={"channels"})
    fields = {"format": 2, "node_url": "https://node.example", "chain_id": CHAIN_ID}
    fields |= {"contracts": contracts, "deployed_block": 1, "note": "ours"}
    site.folder.mkdir()
    site.file.write_text(json.dumps(fields))
    site.file.chmod(0o640)
    return fields


async def verdict(chain, contracts, chain_id=CHAIN_ID):
    (found, *_) = await run_check("", check_channels(chain.rpc, chain_id, contracts))
    return f"{found.status}: {found.message}"


@pytest.mark.parametrize(
    ("absent", "steps"),
    [((), 2), (CANONICAL[1:], 3), (CANONICAL[:1], 4)],
    ids=["both of x402's", "only its escrow", "only its collector"],
)
async def test_it_adds_only_what_the_chain_lacks(site, chain, earlier, absent, steps):
    for address in absent:
        await chain.rpc.call("anvil_setCode", address, "0x")
    plan = await site.cli.json("deploy", "--dir", site.folder, "--dry-run")
    assert (len(plan["plan"]), json.loads(site.file.read_text())) == (steps, earlier)

    made = await site.cli.json("deploy", "--dir", site.folder)
    contracts = Deployment.load(site.file).contracts
    assert (made["contracts"], await site.sent()) == (contracts.model_dump(), steps)
    assert (contracts.channels.escrow == CANONICAL_ESCROW) == (steps < 4)
    assert ("cannot pay" if absent else "can pay") in await verdict(chain, contracts)
    verified = json.loads((site.folder / "verification/channels/contracts.json").read_text())
    assert len(verified["contracts"]) == steps


async def test_the_file_keeps_all_else_and_gains_them_once(site, earlier):
    site.setenv("PIECEWORK_DEPLOYMENT", str(site.file))
    assert "channels: The deployment has no" in "".join(
        said(await site.doctor("--no-node"), "warning")
    )

    outcome = await site.cli("deploy", "--dir", site.folder)
    assert (outcome.status, "Restart the node" in outcome.out) == (0, True), outcome
    written = json.loads(site.file.read_text())
    assert written["contracts"].pop("channels").keys() == {
        "escrow",
        "collector",
        "router",
        "payout_code",
    }
    assert (written, site.file.stat().st_mode & 0o777) == (earlier, 0o640)
    assert "channels: " in "".join(said(await site.doctor("--no-node"), "ok"))
    assert "is never replaced" in await site.cli.error("deploy", "--dir", site.folder)
    assert await site.sent() == 2


async def test_the_first_command_serves_again_but_not_one_for_another_deployment(
    site, chain, earlier
):
    same = {role: chain.wallet(role).address for role in ("curation", "treasury")}
    for option in ("token", "curation", "treasury"):
        assert f"leave out --{option}," in await site.error(**same | {option: new_wallet().address})
    assert "leave out --chain-id," in await site.error(**same, chain_id=1)
    assert (await site.deploy(**same)).contracts.channels


async def test_nothing_is_added_to_registries_that_do_not_check_out(site, earlier):
    typo = ("deploy", "--dir", site.folder / "typo", "--token", site.token)
    assert "needs --chain-id, --curation, --treasury." in await site.cli.error(*typo)
    earlier["contracts"]["job_registry"] = site.token
    site.file.write_text(json.dumps(earlier))
    assert "is not the JobRegistry" in (await site.cli("deploy", "--dir", site.folder)).err
    assert await site.sent() == 0


async def test_an_interrupted_addition_goes_on_and_creates_nothing_twice(
    site, chain, proxy, earlier
):
    async def lose_the_reply_and_the_funds(request):
        reply = await request.forward()
        if not isinstance(reply, str):
            return reply
        await chain.at_rest()
        await chain.set_coin(site.deployer.address, 0)
        return HANG_UP

    proxy.on("eth_sendRawTransaction", lose_the_reply_and_the_funds)
    site.setenv("PIECEWORK_RPC_URL", proxy.url)
    assert "the same command goes on" in (await site.cli("deploy", "--dir", site.folder)).err
    assert (await site.sent(), json.loads(site.file.read_text())) == (1, earlier)

    site.setenv("PIECEWORK_RPC_URL", chain.deployment.rpc_url)
    await chain.set_coin(site.deployer.address, 10**18)
    await site.cli.json("deploy", "--dir", site.folder)
    assert await site.sent() == 2


async def test_doctor_finds_other_code_and_other_wiring(chain):
    at = chain.deployment.contracts

    async def with_changes(**changes):
        contracts = at.model_copy(update={"channels": at.channels.model_copy(update=changes)})
        return await verdict(chain, contracts, chain.deployment.chain_id)

    escrow = (await chain.curate(creation("ChannelEscrow"))).contract_address
    payout = (
        await chain.curate(creation("ChannelPayout", escrow, at.job_registry))
    ).contract_address
    assert "is not the ChannelEscrow" in await with_changes(escrow=at.usdc)
    assert "is not the ChannelRouter" in await with_changes(router=CANONICAL_ESCROW)
    assert "fault: ChannelCollector.x402BatchSettlement() is" in await with_changes(escrow=escrow)
    assert "fault: ChannelRouter.payoutCode() is" in await with_changes(payout_code=payout)

    other_code = await chain.rpc.call("eth_getCode", at.usdc, "latest")
    await chain.rpc.call("anvil_setCode", CANONICAL_ESCROW, other_code)
    assert (await with_changes()).startswith("ok")
    await chain.rpc.call("anvil_setCode", CANONICAL_ESCROW, "0x")
    assert "fault: There is no ChannelEscrow" in await with_changes()


def test_every_companion_has_a_check():
    assert [companion.field for companion in COMPANIONS] == list(COMPANION_CHECKS)


@pytest.mark.parametrize(("has_channels", "steps"), [(True, 1), (False, 3)])
async def test_one_command_adds_every_missing_companion(site, chain, earlier, has_channels, steps):
    if has_channels:
        earlier["contracts"] = chain.deployment.contracts.model_dump(mode="json")
    earlier["contracts"]["event_trigger"] = None
    site.file.write_text(json.dumps(earlier))
    site.setenv("PIECEWORK_DEPLOYMENT", str(site.file))
    assert "no event trigger" in "".join(said(await site.doctor("--no-node"), "warning"))

    await site.cli.json("deploy", "--dir", site.folder)
    assert await site.sent() == steps
    folder = site.folder / "verification" / ("event_trigger" if has_channels else "channels")
    verified = json.loads((folder / "contracts.json").read_text())["contracts"]
    written = json.loads(site.file.read_text())["contracts"]
    assert written["event_trigger"] == verified["EventTrigger"]["address"]
    assert "for 8,191 blocks." in "".join(said(await site.doctor("--no-node"), "ok"))
    assert "is never replaced" in await site.cli.error("deploy", "--dir", site.folder)


async def test_a_deployment_without_automations_gets_no_event_trigger(site, earlier):
    del earlier["contracts"]["automation_registry"], earlier["contracts"]["event_trigger"]
    site.file.write_text(json.dumps(earlier))
    made = await site.cli.json("deploy", "--dir", site.folder)
    assert (made["contracts"]["event_trigger"], await site.sent()) == (None, 2)
    assert "is never replaced" in await site.cli.error("deploy", "--dir", site.folder)


async def test_doctor_checks_the_event_trigger_and_whether_logs_can_be_proved(chain, proxy):
    at = chain.deployment.contracts

    async def last_finding(rpc=chain.rpc, **changes):
        check = check_event_trigger(rpc, chain.deployment.chain_id, at.model_copy(update=changes))
        found = (await run_check("", check))[-1]
        return f"{found.status}: {found.message}"

    other = (await chain.curate(creation("EventTrigger", at.usdc))).contract_address
    assert "is not the EventTrigger" in await last_finding(event_trigger=at.usdc)
    assert "fault: EventTrigger.registry() is" in await last_finding(event_trigger=other)

    async def with_another_header(request):
        return await request.forward() | {"extraData": "0x01"}

    proxy.on("eth_getBlockByHash", with_another_header)
    async with Rpc(proxy.url) as rpc:
        assert "warning: No log of block" in await last_finding(rpc)
    await chain.rpc.call("anvil_setCode", HISTORY, "0x")
    assert "256 blocks, as the chain lacks EIP-2935" in await last_finding()
