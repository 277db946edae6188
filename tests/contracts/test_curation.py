import pytest

from tests.contracts.evm import ZERO, refused
from tests.contracts.market import ALICE, BOB, CURATION, NO_JOB, STRANGER, TREASURY, deploy

SOMEONE = STRANGER.address


@pytest.mark.parametrize(
    ("contract", "function", "args"),
    [
        ("jobs", "setFees", (1, 2)),
        ("jobs", "setSlaAllowed", (60, True)),
        ("jobs", "setTreasury", (SOMEONE,)),
        ("jobs", "transferCuration", (SOMEONE,)),
        ("providers", "register", (SOMEONE, 1, True, 500)),
        ("providers", "setOperator", (1, SOMEONE)),
        ("providers", "setListed", (1, False)),
        ("providers", "setCapacityCeiling", (1, 5)),
        ("providers", "setReputation", (1, 700)),
        ("providers", "registerModel", ("name",)),
        ("providers", "setModelEnabled", (1, False)),
        ("providers", "setAllowedModels", (1, [], False)),
        ("providers", "setAllowlistEntry", (NO_JOB, 1, b"")),
        ("providers", "setJobRegistry", (SOMEONE, True)),
        ("providers", "transferCuration", (SOMEONE,)),
    ],
)
def test_only_curation_changes_a_setting_and_every_change_is_logged(
    market, contract, function, args
):
    contract = getattr(market, contract)
    with refused("NotCuration"):
        contract[function](*args, sender=TREASURY)
    contract[function](*args, sender=CURATION)
    assert contract.logs


@pytest.mark.parametrize("contract", ["jobs", "providers"])
def test_curation_changes_hands_only_when_the_offer_is_accepted(market, contract):
    contract = getattr(market, contract)
    contract.transferCuration(ALICE.address, sender=CURATION)
    assert contract.logs == [("CurationOffered", {"to": ALICE.address})]
    assert (contract.curation(), contract.pendingCuration()) == (CURATION, ALICE.address)
    with refused("NotCuration"):
        contract.transferCuration(BOB.address, sender=ALICE.address)
    with refused("NotPendingCuration"):
        contract.acceptCuration(sender=BOB.address)

    contract.acceptCuration(sender=ALICE.address)
    assert contract.logs == [("CurationChanged", {"curation": ALICE.address})]
    assert (contract.curation(), contract.pendingCuration()) == (ALICE.address, ZERO)
    with refused("NotCuration"):
        contract.transferCuration(CURATION, sender=CURATION)


def test_an_offer_of_curation_can_be_withdrawn(market):
    market.jobs.transferCuration(ALICE.address, sender=CURATION)
    market.jobs.transferCuration(ZERO, sender=CURATION)
    with refused("NotPendingCuration"):
        market.jobs.acceptCuration(sender=ALICE.address)


def test_the_fee_is_at_most_a_tenth(market):
    with refused("FeeTooHigh"):
        market.set_fees(1001, 0)
    market.set_fees(1000, 2**128 - 1)
    assert market.jobs.logs == [("FeesChanged", {"feeBps": 1000, "gasFee": 2**128 - 1})]
    assert (market.jobs.feeBps(), market.jobs.gasFee()) == (1000, 2**128 - 1)


def test_a_treasury_that_would_lose_the_fees_is_refused(market):
    with refused("ZeroTreasury"):
        market.jobs.setTreasury(ZERO, sender=CURATION)
    with refused("InvalidRecipient"):
        market.jobs.setTreasury(market.jobs.address, sender=CURATION)


def test_a_registry_cannot_start_without_curation_or_a_treasury(market):
    parts = (market.providers.address, market.token.address)
    with refused("ZeroTreasury"):
        deploy("JobRegistry", *parts, CURATION, ZERO)
    with refused("ZeroCuration"):
        deploy("JobRegistry", *parts, ZERO, TREASURY)
    with refused("ZeroCuration"):
        deploy("ProviderRegistry", ZERO)
