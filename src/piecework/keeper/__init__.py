"""The keeper: runs automations for their rewards, and does the chain's unpaid tidying."""

from piecework.keeper.keeper import Keeper
from piecework.keeper.settings import KeeperSettings

__all__ = ["Keeper", "KeeperSettings"]
