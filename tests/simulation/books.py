"""The checks of money. All sums follow the manual's formulas, and not the product's code."""

from collections import Counter, defaultdict
from itertools import accumulate, product

from tests.simulation import workload
from tests.simulation.chain import CUSTOMERS, PAYERS, PROVIDERS, TOKENS
from tests.simulation.workload import BELL, BILLED_TOKENS, RATES

_FEE_BPS = 100
# After these the SDK says that a call may have been charged. After any other, it was not.
_IN_DOUBT = {"CallInterrupted"}


def _price(units_in, units_out=BILLED_TOKENS, rates=RATES):
    return max(1, -(-(rates[0] * units_in + rates[1] * units_out) // 10**6))


def _with_fee(charged):
    return charged + charged * _FEE_BPS // 10_000


def payouts(job, ending=None):
    """The provider's and the treasury's, or what they would be with another `ending`."""
    post, ending = job.events[0].args, ending or job.ending
    if ending == "settled":
        charge = _price(post["unitsIn"], rates=(post["rateIn"], post["rateOut"]))
        return charge, charge * _FEE_BPS // 10_000 + post["gasFee"]
    return 0, post["gasFee"] if ending in ("failed", "reclaimed") else 0


def misstatements(jobs, lost_fees=()):
    """Each sum by which their payer may have paid more than it was told, because of reorgs."""
    sums = {0}
    changes = [sum(payouts(job)) - sum(payouts(job, job.overturned)) for job in jobs]
    for change in (*changes, *(-fee for fee in lost_fees)):
        sums |= {each + change for each in sums}
    return sums


# What everybody holds


def _book_jobs(evidence, move):
    for job in evidence.jobs.values():
        charge, fees = payouts(job)
        move(job.payer, "treasury", fees)
        if claim := job.first("Claimed"):
            move(job.payer, PROVIDERS[claim.args["provider"] - 1], charge)


def _book_channels(evidence, move):
    for channel in evidence.channels.values():
        move(channel.payer, "escrow", channel.deposited - channel.refunded)
        move(channel.payer, "treasury", sum(channel.gas_fees))
    created = evidence.named("router", "PayoutCreated")
    workers = {each.args["payout"]: PROVIDERS[each.args["providerId"] - 1] for each in created}
    for event in evidence.named("escrow", "Settled"):
        fee = event.args["amount"] * _FEE_BPS // (10_000 + _FEE_BPS)
        move("escrow", "treasury", fee)
        move("escrow", workers[event.args["receiver"]], event.args["amount"] - fee)


def _book_automations(evidence, move):
    """What a live automation has in escrow stays with the registry, and is nobody's yet."""
    used = evidence.named("event_trigger", "Used")
    keepers_of_logs = {event.tx_hash: event.args["keeper"] for event in used}
    steps = ("Created", "Defined", "Ran", "EvictionRewarded", "Ended")
    for_eviction, unspent = {}, Counter()
    for event in evidence.named("automation_registry", *steps):
        args, number = event.args, event.args["id"]
        if event.name == "Created":
            for_eviction[number] = args["evictionReward"]
            move("treasury", "automation_registry", args["evictionReward"])
        elif event.name == "Defined":
            unspent[number] = args["budget"]
            move("owner", "automation_registry", args["budget"])
            move("owner", "treasury", args["fee"])
        elif event.name == "Ended":
            move("automation_registry", "owner", unspent[number])
            move("automation_registry", "treasury", for_eviction[number])
        else:
            keeper = evidence.names[keepers_of_logs.get(event.tx_hash, args["keeper"])]
            source = "automation_registry" if event.name == "Ran" else "treasury"
            unspent[number] -= args["reward"] * (event.name == "Ran")
            move(source, keeper, args["reward"])


def _holdings(evidence):
    """Whose the tokens are, with each balance in a contract counted for its owner."""
    held = Counter(evidence.tokens)
    kept_in = {
        "job_registry": evidence.prepaid,
        "automation_registry": evidence.earned,
        "event_trigger": evidence.earned_on_logs,
    }
    for contract, balances in kept_in.items():
        held.update(balances)
        held[contract] -= sum(balances.values())
    # The checks of automations say whether the owner's side is rightly shared out.
    created = evidence.named("automation_registry", "Created")
    ended = {event.args["id"] for event in evidence.named("automation_registry", "Ended")}
    accounts = [event.args["account"] for event in created if event.args["id"] not in ended]
    for address in (BELL, *accounts, *(wanted.payee for wanted in evidence.automations)):
        held["owner"] += held.pop(address, 0)
    return held


def money_is_conserved(evidence):
    due = Counter(dict.fromkeys((*PAYERS, "owner"), TOKENS))
    minted, held = due.total(), _holdings(evidence)

    def move(source, target, amount):
        due[source] -= amount
        due[target] += amount

    for book in (_book_jobs, _book_channels, _book_automations):
        book(evidence, move)
    for name in sorted(held.keys() | due.keys()):
        if held[name] != due[name]:
            yield f"{name} has {held[name]}, and should have {due[name]}"
    if not held.total() == evidence.supply == minted:
        yield f"{minted} were minted, the supply is {evidence.supply} and {held.total()} are held"


def channels_paid_what_was_charged(evidence):
    channels = evidence.channels
    for channel_id, channel in channels.items():
        due = _with_fee(evidence.charged.get(channel_id, 0))
        if (channel.claimed, channel.refunded) != (due, channel.deposited - due):
            yield f"{channel_id} owed {due}, and ended as {channel}"
    for channel_id in evidence.charged.keys() - channels.keys():
        if evidence.charged[channel_id]:
            yield f"{channel_id} owes {evidence.charged[channel_id]}, and has no deposit"


# What payers were told


def _prices_of_calls(evidence):
    """By payer and tag: the full price of each call that a model began."""
    prices = defaultdict(list)
    for call in evidence.reports["called"]:
        prices[evidence.names[call["payer"]], call["tag"]].append(_price(call["units"]))
    return prices


def _charges(evidence, payer):
    """The sum of the charges that a payer has seen, and the most that it may have missed."""
    prices, seen, unseen = _prices_of_calls(evidence), 0, 0
    if payer not in CUSTOMERS:
        tags = [workload.tag_of(int(row["custom_id"])) for row in evidence.rows if row["response"]]
        settled = {job.tag for job in _jobs_of(evidence, payer) if job.ending == "settled"}
        return sum(max(prices[payer, tag], default=0) for tag in {*tags} - settled), 0
    for number, events in evidence.errands[payer].items():
        began = prices[payer, workload.tag_of(number)]
        answered, failed = events.get("answered"), events.get("failed")
        receipt = answered and answered["receipt"]
        seen += receipt["charge"] if receipt else 0
        if events["begun"]["kind"].endswith("stream"):
            # One that is cut before its first chunk moves on, and may be charged where it was.
            unseen += sum(began[bool(receipt) :])
        elif not answered and (not failed or _IN_DOUBT & {*failed["causes"]}):
            unseen += max(began, default=0)
    return seen, unseen


def _jobs_of(evidence, payer):
    return [job for job in evidence.jobs.values() if job.payer == payer]


def _channels_of(evidence, payer):
    return {key: channel for key, channel in evidence.channels.items() if channel.payer == payer}


def each_call_was_charged_once(evidence):
    for customer, report, _ in evidence.told("answered"):
        if receipt := report["receipt"]:
            is_whole = receipt["units_out"] == BILLED_TOKENS or report["kind"] == "left stream"
            if not is_whole or receipt["charge"] != _price(
                receipt["units_in"], receipt["units_out"]
            ):
                yield f"{customer}'s errand {report['number']} has a wrong charge: {receipt}"
    for payer in PAYERS:
        charged = sum(evidence.charged.get(key, 0) for key in _channels_of(evidence, payer))
        seen, unseen = _charges(evidence, payer)
        if not seen <= charged <= seen + unseen:
            yield f"{payer} was charged {charged} for calls worth {seen}, with {unseen} in doubt"


def spent(evidence, payer):
    return TOKENS - evidence.tokens.get(payer, 0) - evidence.prepaid.get(payer, 0)


def usage_is_what_left_the_wallet(evidence):
    stated = {report["part"]: report["spent"] for report in evidence.reports["statement"]}
    for payer in PAYERS:
        if stated.get(payer) != spent(evidence, payer):
            yield f"{payer} spent {spent(evidence, payer)}, and its usage is {stated.get(payer)}"


def _costs(evidence, payer):
    """By tag, each cost that came with a result."""
    if payer in CUSTOMERS:
        told = (*evidence.told("ended"), *evidence.told("answered"))
        costs = {report["number"]: report.get("cost") for who, report, _ in told if who == payer}
    else:
        costs = {int(row["custom_id"]): row.get("cost") for row in evidence.rows}
    return {workload.tag_of(number): cost for number, cost in costs.items() if cost is not None}


def untold(evidence, payer):
    """What left a wallet beyond its results' costs and its jobs without a result."""
    costs = _costs(evidence, payer)
    others = sum(sum(payouts(job)) for job in _jobs_of(evidence, payer) if job.tag not in costs)
    return spent(evidence, payer) - sum(costs.values()) - others


def _lost_deposit_fees(evidence, payer):
    """Of confirmed deposits that a reorg put behind a request to close, which refuses them."""
    closing = {event.args["channelId"] for event in evidence.named("router", "CloseRequested")}
    undone = {e.tx_hash: e for e, _ in evidence.undone if e.name == "ChannelFunded"}.values()
    mined = {event.tx_hash for event in evidence.named("router", "ChannelFunded")}
    return [
        event.args["deposit"][-1]
        for event in undone
        if evidence.names[event.args["payer"]] == payer
        and event.args["channelId"] in closing
        and event.tx_hash not in mined
    ]


def costs_add_up_to_what_left_the_wallet(evidence):
    for payer in PAYERS:
        channels = _channels_of(evidence, payer).values()
        unseen = _charges(evidence, payer)[1]
        most = unseen and _with_fee(unseen) + len(channels)
        # A gas fee waits in its channel for the next result. There may be none after a top-up, a
        # kill or a close.
        was_killed = any(life.signals or life.disk_was_full for life in evidence.lives[payer])
        begun = (report["kind"] for who, report, _ in evidence.told("begun") if who == payer)
        may_miss_any = was_killed or "close" in begun
        fees = [fee for each in channels for fee in each.gas_fees[0 if may_miss_any else 1 :]]
        # A repeated call's fee is rounded down by itself, and the odd unit waits likewise.
        if may_miss_any or payer not in CUSTOMERS:
            most += sum(who == payer for who, _ in _prices_of_calls(evidence))
        rest = untold(evidence, payer)
        with_a_cost = [j for j in _jobs_of(evidence, payer) if j.tag in _costs(evidence, payer)]
        changes = misstatements(with_a_cost, _lost_deposit_fees(evidence, payer))
        explained = map(sum, product(accumulate(fees, initial=0), changes))
        if not any(0 <= rest - each <= most for each in explained):
            yield f"{payer} paid {rest} more than it was told, with {most} and {fees} in doubt"


def honest_providers_are_not_blocked(evidence):
    for report in evidence.reports["statement"]:
        yield from (f"{report['part']} blocked one that {why}" for why in report["blocked"])
