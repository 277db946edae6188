"""How often one wallet or provider may do something, as far as this process has seen."""

from piecework.runtime.limits import TokenBucket


class SignerRates:
    def __init__(self) -> None:
        self.orders = TokenBucket(1000, 10_000)
        self.transfers = TokenBucket(0.1, 30)
        # Each pays a gas fee, and a wallet's processes each have channels of their own.
        self.channel_deposits = TokenBucket(10, 1000)
        self.provider_updates = TokenBucket(0.1, 100)
        self.hand_backs = TokenBucket(1, 1000)

    def forget_full(self) -> None:
        for bucket in vars(self).values():
            bucket.forget_full()
