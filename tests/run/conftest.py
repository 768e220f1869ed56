import pytest

from finetune.training.loop import Stepper


@pytest.fixture
def before_step(monkeypatch):
    """before_step(N, action) calls action() once, just before a run's step N."""
    actions = {}
    train = Stepper.train

    def acting(stepper, step):
        if action := actions.pop(step.number, None):
            action()
        return train(stepper, step)

    monkeypatch.setattr(Stepper, "train", acting)
    yield actions.__setitem__
    assert not actions, "the run never reached that step"
