import pytest


@pytest.fixture(scope="session")
def emulation():
    from tests.emulated.inductor import Emulation

    return Emulation()


@pytest.fixture(autouse=True)
def kernels_run_again_afterwards(request):
    """A test that only compiles would otherwise leave the next one's outputs unwritten."""
    yield
    if "emulation" in request.fixturenames:
        from tests.emulated.kernels import journal

        journal.runs_kernels = True
