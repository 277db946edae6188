"""A copy of a node's state, taken while it runs, and the way back from one."""

from piecework.ops.backup.layout import BackupError
from piecework.ops.backup.making import back_up
from piecework.ops.backup.restoring import restore, restore_in_place

__all__ = ["BackupError", "back_up", "restore", "restore_in_place"]
