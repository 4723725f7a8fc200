import pytest
from emulation import Emulator, build


@pytest.fixture(scope="session")
def emulator():
    return Emulator(build())
