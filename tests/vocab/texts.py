"""Generated text in other scripts, and the command that learns tokens from it."""

import random

from utils import extend_model_vocab

SYLLABLES = {
    "greek": "κα λο μέ ρα νι σί του πο λύ θά λασ σα και ες".split(),  # noqa: SIM905
    "amharic": "ሰ ላ ም አ ዲ ስ በ ባ ት ሮ".split(),  # noqa: SIM905
}
ENGLISH = "The frobnitz reads a “message”, twice:\n\n  it's 12345 zorblaxes — naïve café…"
ODD = ["", " ", "καλο  μέρα\n\tκαι ✓ 日本", "σασασασα σασασα", "και,και «και»7", "ሰላም ሰ።"]


def prose(words, seed=0, script="greek"):
    """With the same few English words in it, often enough to tempt the learner."""
    rng = random.Random(0)
    known = ["".join(rng.choices(SYLLABLES[script], k=rng.randint(1, 4))) for _ in range(150)]
    known[3:3] = ["frobnitz", "zorblaxes"]
    rng = random.Random(seed)
    chosen = rng.choices(known, [1 / (rank + 2) for rank in range(len(known))], k=words)
    return "".join(word + rng.choice([" "] * 8 + [", ", ".\n"]) for word in chosen)


def extend(base, out, *flags):
    arguments = ["--original_model_ckpt", base, "--extended_model_ckpt", out, *flags]
    extend_model_vocab.main(list(map(str, arguments)))
    return out


def learned(base, out, count=60, *flags, text=None):
    corpus = out.with_suffix(".txt")
    corpus.write_text(text or prose(3000) + prose(1000, script="amharic"), encoding="utf-8")
    return extend(base, out, "--from_data", corpus, "--new_tokens", count, *flags)
