from tests.contracts.evm import now, refused
from tests.contracts.market import NEW_KEY, OPERATOR, RIVAL, STRANGER
from tests.contracts.signing import SPOILERS

QUOTE = (1, 3600, 2**128 - 1, 7)


def snapshot(market, quotes=(QUOTE,), at=None, key=OPERATOR, provider_id=1):
    fields = (provider_id, now() if at is None else at, quotes)
    return fields, key.sign(market.asks_domain, "AskSnapshot", *fields)


def publish(market, *snapshots):
    """The provider and date of each snapshot that was taken."""
    market.asks.setAsks(*zip(*snapshots, strict=True))
    return [(log["providerId"], log["signedAt"]) for log in market.asks.logged("AsksPublished")]


def test_a_snapshot_overwrites_only_the_pairs_that_it_lists(market):
    quotes = (QUOTE, (1, 60, 3, 4), (2, 3600, 5, 6))
    publish(market, snapshot(market, quotes))
    assert market.asks.logged("AsksPublished") == [
        {"providerId": 1, "signedAt": now(), "quotes": quotes}
    ]

    publish(market, snapshot(market, [(1, 60, 0, 0), (2, 3600, 8, 2**128 - 1)], now() + 1))
    rates = [market.asks.getQuote(1, model, sla) for model, sla, *_ in quotes]
    assert rates == [QUOTE[2:], (0, 0), (8, 2**128 - 1)]
    assert market.asks.getQuote(2, 1, 3600) == (0, 0)


def test_a_snapshot_is_newer_than_the_last_and_at_most_an_hour_ahead(market):
    dates = [0, 5, 5, 4, 6, now() + 3601, now() + 3600]
    taken = publish(market, *(snapshot(market, at=at) for at in dates))
    assert taken == [(1, 5), (1, 6), (1, now() + 3600)]
    assert market.asks.lastSignedAt(1) == now() + 3600


def test_a_snapshot_has_at_most_64_quotes(market):
    def of_size(size, at):
        return snapshot(market, [(model, 60, 1, 1) for model in range(size)], at)

    taken = publish(market, of_size(0, 1), of_size(64, 2), of_size(65, 3), of_size(128, 4))
    assert taken == [(1, 1), (1, 2)]
    assert (market.asks.getQuote(1, 63, 60), market.asks.getQuote(1, 64, 60)) == ((1, 1), (0, 0))


def test_only_the_providers_current_operator_sets_its_prices(market):
    market.providers.setOperator(1, NEW_KEY.address)
    fields, sig = snapshot(market, key=NEW_KEY)
    taken = publish(
        market,
        snapshot(market, key=OPERATOR),
        snapshot(market, key=RIVAL),
        snapshot(market, key=STRANGER, provider_id=0),
        snapshot(market, key=STRANGER, provider_id=9),
        ((*fields[:2], [(1, 3600, 1, 1)]), sig),
        snapshot(market, key=RIVAL, provider_id=2),
    )
    assert taken == [(2, now())]

    malformed = [(fields, spoil(sig)) for spoil in SPOILERS.values()]
    assert publish(market, *malformed) == []
    assert publish(market, (fields, sig)) == [(1, now())]


def test_each_snapshot_needs_a_signature(market):
    with refused("LengthMismatch"):
        market.asks.setAsks([snapshot(market)[0]], [])
