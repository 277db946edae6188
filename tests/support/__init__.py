"""What tests share."""

from tests.support.waiting import eventually, running

__all__ = ["eventually", "running"]
