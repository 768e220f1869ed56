"""Rewards that were written for TRL, and rewards that fail."""

import asyncio
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch

from finetune.errors import UserError
from finetune.evaluation.metrics import columns_of
from finetune.io.user_functions import name_of
from tests.support.conversations import said
from tests.support.launch import execute
from tests.support.prompts import Scripted

TEXTS = [{"prompt": f"Say {number}.", "wanted": number} for number in (1, 2, 3)]
CHATS = [record | {"prompt": [said("user", record["prompt"])]} for record in TEXTS]


def answered(tmp_path, rewards, records=TEXTS, answers=("1", "x", "3"), **keys):
    run = Scripted(tmp_path, records, rewards=rewards, **keys)
    run.say(*answers)
    return run


def test_trls_own_rewards_run_by_name_and_as_objects(tmp_path):
    from trl import rewards

    overlong = rewards.get_soft_overlong_punishment(max_completion_len=30, soft_punish_cache=20)
    given = ["trl.rewards:think_format_reward", overlong]
    answers = ["<think>\nHm.\n</think>\n1", "2", "3" * 40]
    run = answered(tmp_path, given, CHATS, answers, reward_weights=[2, 0.5])
    formats = np.array([1.0, 0, 0])
    lengths = np.array(overlong([run.tokens(answer) for answer in answers]))
    assert len(set(lengths)) == 3
    np.testing.assert_allclose(run.score().total, 2 * formats + 0.5 * lengths)

    with pytest.raises(UserError, match="a completion is text where the record's prompt is"):
        answered(tmp_path, given).score()


@pytest.mark.parametrize("records", [TEXTS, CHATS])
def test_a_reward_gets_what_trl_gives(tmp_path, records):
    seen = {}

    def reward(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("size", 2)
        arguments["log_metric"]("size", 4)
        arguments["log_extra"]("note", list("abc"))
        return [1, None, True]

    run = answered(tmp_path, [reward], records)
    scored = run.score(step=4)
    texts = ["1", "x", "3"]
    assert seen["prompts"] == [record["prompt"] for record in records]
    as_messages = [[said("assistant", text)] for text in texts]
    assert seen["completions"] == (texts if records is TEXTS else as_messages)
    assert seen["completion_ids"] == list(map(run.tokens, texts))
    assert seen["wanted"] == [1, 2, 3]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (4, 10)
    assert scored.means() == {"reward": 1, "rewards/reward": 1, "logged/size": 3}
    assert scored.extras == {"note": list("abc")} and np.isnan(scored.total[1])


def right(completions, wanted, scale=1, **_):
    return [scale * (text == str(want)) for text, want in zip(completions, wanted, strict=True)]


async def awaited(**arguments):
    await asyncio.sleep(0)
    return right(**arguments)


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    async def __call__(self, completions, wanted):
        return right(completions, wanted, self.scale)

    def method(self, **arguments):
        return right(scale=self.scale, **arguments)


def with_an_alarm(**arguments):
    def ring(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(5)
    except TimeoutError:
        return right(**arguments)
    finally:
        signal.signal(signal.SIGALRM, earlier)


def test_any_callable_may_return_any_sequence_of_numbers(tmp_path):
    scales = {
        awaited: 1,
        Scaled(2): 2,
        Scaled(3).method: 3,
        Scaled(4).method: 4,
        partial(right, scale=Fraction(5)): 5,
        partial(awaited, scale=np.float32(6)): 6,
        with_an_alarm: 1,
        lambda **arguments: torch.tensor(right(**arguments)): 1,
        lambda **arguments: map(torch.tensor, right(**arguments)): 1,
    }
    by_name = answered(tmp_path, list(scales)).score().by_name
    assert [each.tolist() for each in by_name.values()] == [[x, 0, x] for x in scales.values()]
    assert "right" in by_name


def test_a_callables_digest_follows_its_code_and_not_its_address(tmp_path):
    made = [Scaled(1), Scaled(1), partial(right, scale=1), partial(right, scale=2)]
    assert name_of(made[0]) != name_of(made[1])
    digests = [answered(tmp_path, [each]).rewards.digest for each in made]
    assert digests[0] == digests[1] and digests[2] != digests[3]


def test_a_column_that_only_other_records_have_is_none(tmp_path):
    records = [{"prompt": "Code it.", "tests": ["a"]}, {"prompt": "Say it."}]
    run = answered(tmp_path, [lambda tests: [each is None for each in tests]], records, "ab")
    run.rewards.columns = columns_of(records)
    del run.episodes[0]
    assert run.score().total.tolist() == [1]


_SHARING = """
import multiprocessing

seen = []

def length(text):
    return len(text)

def first(completions):
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        seen.extend(pool.map(length, completions))
    return [0] * len(completions)

def second(completions):
    return seen
"""


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_files_functions_share_its_variables_and_may_use_processes(tmp_path, method, order):
    stem = f"sharing_{method}_{order + 1}"
    (tmp_path / f"{stem}.py").write_text(_SHARING.format(method=method))
    (tmp_path / "beside.py").write_text(f"from {stem} import second as third")
    names = [f"{stem}.py:first", f"{stem}.py:second", "beside.py:third"][::order]
    run = answered(tmp_path, [f"{tmp_path}/{name}" for name in names], answers=["a", "bb", "ccc"])
    run.rewards.metrics.sort(key=lambda metric: metric.name)
    by_name = run.score().by_name
    assert by_name["second"].tolist() == by_name["third"].tolist() == [1, 2, 3]


def under_bare_excepts():
    while True:
        try:
            try:  # noqa: SIM105
                time.sleep(60)
            except:  # noqa: E722
                pass
        except:  # noqa: E722
            pass


def giving_up():
    with suppress(BaseException):
        time.sleep(60)
    return 0


async def blocking():
    time.sleep(60)


LATE = "did not return within 0.25 s"


@pytest.mark.parametrize(
    "misdeed, message",
    [
        (lambda: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (sys.exit, "raised SystemExit"),
        (lambda: float("nan"), "returned nan"),
        (lambda: -float("inf"), "returned -inf"),
        (lambda: "1", "returned '1'"),
        (lambda: time.sleep(60), LATE),
        (under_bare_excepts, LATE),
        (giving_up, LATE),
        (lambda: re.match("(a+)+$", "a" * 60 + "!"), LATE),
        (lambda: asyncio.sleep(60), LATE),
        pytest.param(blocking, LATE, marks=pytest.mark.slow),
    ],
)
def test_a_failure_names_the_reward_and_the_record(tmp_path, misdeed, message):
    async def gathered(values):
        return [await each if asyncio.iscoroutine(each) else each for each in values]

    def faulty(wanted):
        values = [misdeed() if number == 2 else 0 for number in wanted]
        return gathered(values) if any(map(asyncio.iscoroutine, values)) else values

    tracer = sys.gettrace()
    with pytest.raises(UserError, match=f"prompts.jsonl, line 2: the reward faulty {message}"):
        answered(tmp_path, [faulty], timeout=0.25).score()
    assert sys.gettrace() is tracer
    assert answered(tmp_path, [awaited], timeout=20).score().total.tolist() == [1, 0, 1]


def test_a_reward_times_out_outside_the_main_thread_too(tmp_path):
    run = answered(tmp_path, [lambda: time.sleep(60)], timeout=0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match="did not return"):
        pool.submit(run.score).result()


def by_threes(wanted):
    scores = np.reshape(wanted, (-1, 3))
    return [float("x") for _ in scores]


@pytest.mark.parametrize(
    "reward, message",
    [
        (lambda: [1], "returned 1 score(s) for the 3 answer(s)"),
        (lambda: "123", "returned '123' for the 3 answer(s)"),
        (lambda: None, "returned None for the 3 answer(s)"),
        (lambda solution: [], "'solution'. It is called as `def reward(prompts, completions"),
        (by_threes, "on the 3 answer(s) from here on: could not convert"),
    ],
)
def test_a_fault_of_the_whole_call_blames_no_one_record(tmp_path, reward, message):
    with pytest.raises(UserError, match=re.escape(message)):
        answered(tmp_path, [reward]).score()


_LEAVING_A_THREAD = """
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from finetune import command
from finetune.io.user_calls import TimedOut, start_call

def main():
    with suppress(TimedOut):
        start_call(ThreadPoolExecutor().submit(time.sleep, 600).result, 0.1).result()
    return 3

command.run(main)
"""


@pytest.mark.slow
def test_a_thread_that_hangs_does_not_keep_the_command_alive():
    command = [sys.executable, "-c", _LEAVING_A_THREAD]
    assert execute(command, check=False, timeout=60, fresh=True).returncode == 3
