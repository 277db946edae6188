import pytest

from tests.support.sending import Sending


@pytest.fixture
def sending(chain, proxy):
    return Sending(chain, proxy)
