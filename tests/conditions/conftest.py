import pytest

from tests.conditions.jobs import NOW


@pytest.fixture(scope="session")
def deployed_engine():
    import boa

    from tests.conditions.engine import Engine

    # An EVM of its own, so that the clock and the nonces of other tests' EVM stay as they are.
    env = boa.Env()
    with boa.swap_env(env):
        env.timestamp = NOW
        return env, Engine()


@pytest.fixture
def engine(deployed_engine):
    """The contracts as deployed. Whatever the test does to the chain or its clock is undone."""
    import boa

    env, engine = deployed_engine
    with boa.swap_env(env), env.anchor():
        yield engine
