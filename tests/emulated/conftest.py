import pytest


@pytest.fixture(scope="session")
def emulation():
    from tests.emulated.inductor import Emulation

    return Emulation()
