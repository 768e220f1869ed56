"""What `init` chooses for a run that samples its own answers."""

import pytest

from finetune import api
from finetune.config.parsing import load_config
from tests.support.conversations import template_text


def chosen(zoo, tmp_path, answers, **keys):
    data = [{"question": f"What is {n} + 1?", "answer": text} for n, text in enumerate(answers)]
    model = zoo.config(tmp_path / "run")["model_id_or_path"]
    keys = {"objective.rewards": "exact_match", "device": "cpu"} | keys
    return load_config(api.init(model, data, tmp_path / "config.yaml", **keys))


def test_numbers_get_short_answers_and_settings_of_their_own(zoo, tmp_path):
    config = chosen(zoo, tmp_path, ["$18", "1/2", *map(str, range(40))])
    objective = config.objective
    assert (objective.kind, objective.answer_regex, objective.beta) == ("grpo", "last_number", 0)
    assert objective.max_tokens <= 64 and config.records_per_step == 8
    assert (config.optim.schedule, config.optim.weight_decay) == ("constant", 0)
    assert not config.lora.dropout and config.evaluates and config.eval_freq < config.max_steps


def test_one_late_answer_in_words_keeps_the_whole_text_compared(zoo, tmp_path):
    assert chosen(zoo, tmp_path, [*map(str, range(250)), "x + 2"]).objective.answer_regex is None


@pytest.mark.slow
def test_a_model_that_thinks_gets_more_room(zoo, tmp_path):
    def room(name, **keys):
        (tmp_path / name).mkdir()
        template = {"chat_template": template_text("qwen3")}
        return chosen(zoo, tmp_path / name, "1234", **template | keys).objective.max_tokens

    assert room("on") > room("off", chat_template_kwargs={"enable_thinking": False})
