from piecework.chain.tx.transactions import created_address
from tests.contracts.evm import artifact, refused
from tests.contracts.market import CURATION, STRANGER, deploy


def test_only_its_deployer_launches_and_only_once_at_the_address_foretold(market):
    launcher, code = deploy("Launcher"), bytes.fromhex(artifact("DevToken")["bytecode"][2:])
    with refused("not the deployer"):
        launcher.launch(code, sender=STRANGER.address)

    launcher.launch(code, sender=CURATION)
    assert launcher.launched() == created_address(launcher.address, 1)
    with refused("already launched"):
        launcher.launch(code, sender=CURATION)
