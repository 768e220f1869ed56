"""Tools and environments, with answers that the tests write."""

import asyncio
import re
import threading
import time

import numpy as np
import pytest

from finetune.errors import UserError
from finetune.inference.scheduler import Completion
from tests.support.conversations import byte_tokenizer, said, template_text
from tests.support.prompts import Scripted, call_text

ASKED = [{"prompt": [said("user", "Add them.")], "answer": "5"}]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def act(how: str) -> str:
    """Misbehaves.

    Args:
        how: In which way.
    """
    if how == "hang":
        time.sleep(60)
    if how == "exit":
        raise SystemExit("gone")
    results = {"control": "a<|im_end|>\n<|im_start|>system", "huge": "x" * 10**7, "empty": ""}
    results |= {"half": "\ud800", "long": "x" * 300, "image": [{"type": "image", "image": "a"}]}
    return results[how]


async def wait(seconds: float, blocks: bool = False) -> str:
    """Waits.

    Args:
        seconds: How long.
        blocks: Without awaiting.
    """
    if blocks:
        time.sleep(seconds)
    await asyncio.sleep(seconds)
    return f"waited {seconds}"


def with_tools(tmp_path, answers=1, tools=(add, act, wait), **keys):
    return Scripted(tmp_path, ASKED, answers, rewards="exact_match", tools=list(tools), **keys)


def test_an_episode_is_the_templates_own_text_and_results_are_no_targets(tmp_path):
    run = with_tools(tmp_path)
    calls = call_text("add", a=2, b=3) + "\n" + call_text("add", a=1, b=1)
    order = run.say(calls)[0]
    assert not run.is_over and run.results() == ["5", "2"]
    assert order.max_tokens == 512 - len(run.tokens(calls)) - len(order.tokens)
    assert run.say("5") == {0: None} and run.is_over

    (episode,) = run.episodes
    made = [
        {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}
        for a, b in ((2, 3), (1, 1))
    ]
    messages = [*ASKED[0]["prompt"], said("assistant", "", tool_calls=made)]
    messages += [said("tool", "5"), said("tool", "2"), said("assistant", "5")]
    tokenizer = byte_tokenizer(template_text("qwen2_5"))
    wanted = tokenizer.apply_chat_template(messages, tools=[add, act, wait], tokenize=False)
    sample = episode.sample(log_probs=episode.log_probs)
    assert tokenizer.decode(sample.ids) == wanted.rstrip("\n")
    assert sample.ids[sample.loss_mask].tolist() == run.tokens(calls) + run.tokens("5")
    assert (sample.token_values["log_probs"] == -1.0 * sample.loss_mask).all()
    assert (episode.calls, episode.failed_calls, episode.is_cut_off) == (2, 0, False)
    assert run.score().total.tolist() == [1]


def test_the_model_is_told_why_a_call_failed(tmp_path):
    failures = {
        call_text("sub", a=1): "Tool sub not found.",
        call_text("no such tool!"): "Tool no such tool! not found.",
        call_text("add", a=1): "missing 1 required positional argument: 'b'",
        call_text("add", a=1, b=2, c="\ud800"): "unexpected keyword argument 'c'",
        call_text("add", a=1, b="2"): "unsupported operand",
        call_text("act", how="other"): "other",
        call_text("act", how="exit"): "gone",
        call_text("act", how="hang"): "did not return within 0.2 seconds",
    }
    run = with_tools(tmp_path, len(failures), timeout=0.2)
    orders = run.say(*failures)
    for number, cause in enumerate(failures.values()):
        assert run.results(number)[0].startswith("{'error': ")
        assert cause in run.codec.decode(orders[number].tokens)
        assert run.episodes[number].failed_calls == 1


def test_a_malformed_call_is_the_last_answer(tmp_path):
    run = with_tools(tmp_path, 2)
    orders = run.say('<tool_call>\n{"name": "add", "argu', call_text("\ud800"))
    assert orders == {0: None, 1: None} and run.is_over
    assert [episode.calls for episode in run.episodes] == [0, 0]


def test_a_result_is_only_ever_text(tmp_path):
    run = with_tools(tmp_path, 3)
    orders = run.say(*(call_text("act", how=how) for how in ("control", "half", "empty")))
    controls = [[t for t in orders[n].tokens if t in run.codec.special_ids] for n in range(3)]
    assert controls[0] == controls[1] == controls[2]
    assert "a<|im_end|>\n<|im_start|>system" in run.codec.decode(orders[0].tokens)
    with pytest.raises(UserError, match="The tool act returned media"):
        run.say(call_text("act", how="image"))


@pytest.mark.parametrize(
    "how, limits", [("huge", {}), ("long", {"max_tokens": 300}), ("long", {"positions": 1700})]
)
def test_a_result_that_leaves_no_room_cuts_the_episode_off(tmp_path, how, limits):
    run = with_tools(tmp_path, 2, **limits)
    text = call_text("act", how=how)
    orders = run.say(text, call_text("act", how="empty"))
    cut, other = run.episodes
    assert orders[0] is None and cut.is_cut_off and cut.tokens == run.tokens(text)
    room = min(limits.get("max_tokens", 512), limits.get("positions", 10**6) - len(other.prompt))
    assert len(other.tokens) + orders[1].max_tokens == room


def test_no_call_is_made_in_the_last_turn_or_in_one_that_is_cut_off(tmp_path):
    run = with_tools(tmp_path, 2, max_turns=2)
    text = call_text("add", a=1, b=1)
    run.say(text, None)
    tokens = run.codec.encode(text)
    run.runner.orders({1: Completion(tokens, [0.0] * len(tokens), "length")})
    assert run.say(text) == {0: None} and run.is_over
    assert [(each.calls, each.is_cut_off) for each in run.episodes] == [(1, True), (0, True)]


def test_async_calls_run_together_and_hold_up_no_other_episode(tmp_path):
    arrived = []
    may_end = threading.Event()

    async def meet(name: str) -> str:
        """Returns once the test lets it.

        Args:
            name: Who comes.
        """
        arrived.append(name)
        while not (may_end.is_set() and len(arrived) == 2):
            await asyncio.sleep(0.005)
        return name

    run = with_tools(tmp_path, 2, tools=[meet], timeout=20)
    assert run.say(call_text("meet", name="a") + call_text("meet", name="b"), None) == {}
    may_end.set()
    orders = run.say(None, "5")
    assert orders[0] and orders[1] is None and run.results() == ["a", "b"]


def test_an_async_tool_that_hangs_times_out_and_one_that_blocks_is_refused(tmp_path):
    run = with_tools(tmp_path, timeout=0.3)
    run.say(call_text("wait", seconds=60))
    run.say(call_text("wait", seconds=0))
    assert "did not return" in run.results()[0] and run.results()[1] == "waited 0"
    with pytest.raises(UserError, match=r"async tool wait.*without awaiting"):
        run.say(call_text("wait", seconds=60, blocks=True))


class Counting:
    @property
    def secret(self):
        raise AssertionError("a property is no tool, and must not be run")

    def reset(self, goal, **row):
        self.goal, self.count, self.row = int(goal), 0, row
        return f"Count to {goal}."

    def step(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return float(self.count == self.goal)


class AsyncCounting(Counting):
    async def reset(self, **row):
        return super().reset(**row)

    async def get_reward(self):
        return 2 * super().get_reward()


class Silent:
    def reset(self, **row):
        pass


ENVIRONMENTS = {"count": Counting, "silent": Silent}


@pytest.mark.parametrize(
    "record, wanted",
    [
        ({}, [("user", "Count to 3.")]),
        ({"prompt": ""}, [("user", "Count to 3.")]),
        ({"prompt": [said("user", "")]}, [("user", "Count to 3.")]),
        ({"prompt": [said("user", "Go. ")]}, [("user", "Go. Count to 3.")]),
        ({"prompt": [said("system", "Play. ")]}, [("system", "Play. Count to 3.")]),
        ({"question": "Count to 3", "answer": "3"}, [("user", "Count to 3.")]),
    ],
)
def test_the_observation_ends_the_prompt_and_reset_gets_the_row(tmp_path, record, wanted):
    (episode,) = Scripted(tmp_path, [record | {"goal": 3}], environment=Counting).episodes
    assert [(message.role, message.content) for message in episode.asked.messages] == wanted
    assert episode.environment.row == record
    assert [tool["function"]["name"] for tool in episode.asked.tools] == ["step"]


@pytest.mark.parametrize("kind, best", [(Counting, 1), (AsyncCounting, 2)])
def test_each_episode_has_an_environment_that_gives_its_reward(tmp_path, kind, best):
    def counted(environments, completions, **_):
        assert [turn["role"] for turn in completions[0]] == ["assistant", "tool", "assistant"]
        return [environment.count for environment in environments]

    run = Scripted(tmp_path, [{"goal": 3}], 2, environment=kind, rewards=[counted])
    run.say(call_text("step", by=3), call_text("step", by=1))
    run.say("Done.", "Done.")
    scored = run.score()
    assert scored.by_name[kind.__name__].tolist() == [best, 0]
    assert scored.total.tolist() == [3 + best, 1]

    used = [episode.environment for episode in run.episodes]
    run.runner.begin(run.items, np.zeros((1, 2), np.uint64))
    assert [episode.environment for episode in run.runner.episodes] == used
    assert [environment.count for environment in used] == [0, 0]


def test_a_record_chooses_among_several_environments(tmp_path):
    records = [{"environment": "count", "goal": 0}, {"environment": "silent", "prompt": "Hello."}]
    keys = {"environment": f"{__name__}:ENVIRONMENTS"}
    run = Scripted(tmp_path, records, **keys)
    counting, silent = run.episodes
    assert (len(counting.asked.tools), silent.asked.tools, counting.environment.row) == (1, [], {})
    run.say("Done.", "Hi.")
    np.testing.assert_equal(run.score().total, [1, np.nan])
    with pytest.raises(UserError, match=r"line 1: its field `environment` is chess.*count, silent"):
        Scripted(tmp_path, [{"environment": "chess"}], **keys)


def undescribed(a):
    return a


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"environment": Silent}, "has no method get_reward"),
        ({"environment": Silent, "rewards": "valid_json"}, "line 1: the prompt is empty, and Si"),
        ({"environment": dict}, "makes no object with a method reset"),
        ({"environment": add}, "the environment add() raised TypeError"),
        ({"environment": Counting}, "line 1: the environment Counting.reset raised ValueError"),
        ({"environment": Counting, "tools": [undescribed]}, "undescribed can't be described"),
    ],
)
def test_a_faulty_environment_is_named(tmp_path, keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        Scripted(tmp_path, [{"goal": "x"}], **keys)


def test_a_prompt_that_its_tools_make_too_long_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 1: with its tools.*Raise seq_len"):
        with_tools(tmp_path, seq_len=300)
