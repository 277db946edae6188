"""How often one wallet or provider may do something, as far as this process has seen."""

from piecework.runtime.limits import TokenBucket


class SignerRates:
    def __init__(self) -> None:
        self.orders = TokenBucket(1000, 10_000)
        self.transfers = TokenBucket(0.1, 30)
        self.provider_updates = TokenBucket(0.1, 100)
        self.hand_backs = TokenBucket(1, 1000)

    def forget_full(self) -> None:
        for bucket in (self.orders, self.transfers, self.provider_updates, self.hand_backs):
            bucket.forget_full()
