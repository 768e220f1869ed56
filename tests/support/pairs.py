"""Generated preference pairs, and configs that train on them or from a teacher."""

import random

from tests.support import tiny

SYSTEM = "green lamp under north window"


def pairs(count, seed=0):
    """Some share a system prompt, a whole prompt, or the start of their two answers."""
    rng = random.Random(seed)
    records = []
    for number in range(count):
        if number % 4 != 3:
            asked = tiny.chat(tiny.sentence(rng, 1, 8), "", rng.choice([None, SYSTEM]))
        opening = rng.choice(["", "slow river "])
        chosen, rejected = (
            f"{opening}{own} {tiny.sentence(rng, 1, 9)}" for own in ("lamp", "stone")
        )
        records.append(
            {
                "prompt": asked["messages"][:-1],
                "chosen": [{"role": "assistant", "content": chosen}],
                "rejected": [{"role": "assistant", "content": rejected}],
            }
        )
    return records


def pair_config(zoo, run_dir, model=None, kind="dpo", **changes):
    files = {"instruct_data": pairs(14), "eval_instruct_data": pairs(5, seed=1)}
    data = {
        key: tiny.write_jsonl(zoo.root / f"pairs-{key}.jsonl", records)
        for key, records in files.items()
    }
    settings = dict(data=data, records_per_step=5, seq_len=48, objective__kind=kind)
    return zoo.config(run_dir, model, **settings | changes)


def distill_config(zoo, run_dir, model=None, teacher=None, **changes):
    """The teacher is wider, caps its logits, and has more rows that only pad its table."""
    teacher = teacher or zoo.hf("gemma2", hidden_size=96, vocab_size=400)
    objective = {"kind": "distill", "teacher": str(teacher), "temperature": 1.7}
    return zoo.config(run_dir, model, **dict(objective=objective, records_per_step=5) | changes)
