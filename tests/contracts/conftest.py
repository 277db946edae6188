import boa
import pytest

from tests.contracts.market import Market


@pytest.fixture(scope="session")
def deployed_market():
    boa.env.timestamp = 1_800_000_000
    return Market()


@pytest.fixture
def market(deployed_market):
    """The market as deployed. Whatever the test does to the chain or its clock is undone."""
    with boa.env.anchor():
        yield deployed_market
