import pytest

from piecework.runtime.limits import MAX_KEYS, ConcurrencyLimit, Exceeded, TokenBucket


def test_a_bucket_gives_its_burst_and_then_its_rate():
    now = [0.0]
    bucket = TokenBucket(2, 3, lambda: now[0])
    assert [bucket.take("a", 2), bucket.take("a", 2), bucket.take("a")] == [True, False, True]
    assert bucket.is_full("b")
    now[0] = 1
    assert bucket.left("a") == 2
    bucket.adjust("a", -5)
    assert bucket.left("a") == -3
    now[0] = 100
    assert bucket.left("a") == 3
    bucket.forget_full()
    assert len(bucket) == 0


def test_a_flood_of_keys_resets_the_least_recently_used():
    bucket = TokenBucket(0, 1)
    for key in range(MAX_KEYS + 1):
        bucket.take(key)
    assert (len(bucket), bucket.left(0), bucket.left(1)) == (MAX_KEYS, 1, 0)


def test_a_concurrency_limit_holds_its_total_its_reserve_and_each_share():
    limit = ConcurrencyLimit(8, OverflowError, per_key=2)
    with limit.hold(2, "a"):
        assert limit.exceeded(1, "a") == Exceeded(2, per_key=True)
        assert limit.exceeded(6, "b") is None
        assert limit.exceeded(7, "b") == Exceeded(8, per_key=False)
        assert limit.exceeded(4, reserved=2) is None
        with pytest.raises(OverflowError, match="limit=6"), limit.hold(5, reserved=2):
            pass
        assert limit.used == 2
    assert (limit.used, limit.exceeded(2, "a")) == (0, None)
