import boa
import pytest

from tests.automation_contracts.world import World


@pytest.fixture(scope="session")
def deployed_world():
    boa.env.timestamp = 1_800_000_000
    return World()


@pytest.fixture
def world(deployed_world):
    """The contracts as deployed. Whatever the test does to the chain or its clock is undone."""
    with boa.env.anchor():
        yield deployed_world
