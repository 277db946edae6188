import boa
import pytest

from tests.contracts.market import Market


@pytest.fixture(scope="session")
def deployed():
    boa.env.timestamp = 1_800_000_000
    return Market()


@pytest.fixture
def market(deployed):
    """The market as deployed. Whatever the test does to the chain or its clock is undone."""
    with boa.env.anchor():
        yield deployed
