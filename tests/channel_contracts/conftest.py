import boa
import pytest

from tests.channel_contracts.world import World


@pytest.fixture(scope="session")
def deployed_channels():
    boa.env.timestamp = 1_800_000_000
    return World()


@pytest.fixture
def world(deployed_channels):
    """The contracts as deployed. Whatever the test does to the chain or its clock is undone."""
    with boa.env.anchor():
        yield deployed_channels


@pytest.fixture
def escrow(world):
    return world.escrow


@pytest.fixture
def router(world):
    return world.router


@pytest.fixture
def channel(world):
    """A funded channel between four plain accounts, which the router knows nothing of."""
    return world.fund(world.config())


@pytest.fixture
def routed(world):
    """A funded channel of the first provider, opened through the router."""
    return world.open(world.routed_config())
