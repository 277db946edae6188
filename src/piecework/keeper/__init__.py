"""The keeper: runs automations for their rewards, and does unpaid maintenance on chain."""

from piecework.keeper.keeper import Keeper
from piecework.keeper.settings import KeeperSettings

__all__ = ["Keeper", "KeeperSettings"]
