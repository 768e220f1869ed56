"""What a tuned model has to beat: a base that is told the task, and two simple classifiers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from finetune.data.items import conversations_in
from finetune.data.packing import Part, scramble
from finetune.errors import need
from finetune.inference.labels import Label
from finetune.scoring.questions import Question, text_since_last_answer
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message

TOLD_THE_LABELS = "the base, told the labels"
LIKELIEST = "the base's likeliest label"
COMMONEST = "the commonest class"
TF_IDF = "TF-IDF"
SHOTS = 3
_MOST_EXAMPLES = 20_000  # for TF-IDF
_CHOSEN_AMONG = 20  # examples, of which the shorter ones are shown


class Example(NamedTuple):
    prompt: Conversation
    answer: Message


def _examples(parts: Sequence[Part], most: int) -> list[Example]:
    """Returns up to so many training records that have one answer, drawn at random."""
    keys = [scramble(part.column("digest"), 0) for part in parts]
    largest = np.sort(np.concatenate(keys))[:most][-1]
    examples = []
    for part, own_keys in zip(parts, keys, strict=True):
        for _, conversation in conversations_in(replace(part, rows=part.rows[own_keys <= largest])):
            *asked, answer = conversation.messages
            if answer.trained and not answer.calls and not any(own.trained for own in asked):
                examples.append(Example(replace(conversation, messages=asked), answer))
    return examples


def commonest(labels: Sequence[Label]) -> Label:
    return max(labels, key=lambda label: label.records)


def tf_idf_answers(training: Sequence[Part], questions: Sequence[Question]) -> list[str]:
    """Returns the labels that logistic regression gives, on n-grams of words and of characters."""
    need("sklearn", "The TF-IDF baseline", "metrics")
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True),
        TfidfVectorizer(
            analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=100_000
        ),
    )
    model = make_pipeline(features, LogisticRegression(C=10, max_iter=1000))
    examples = _examples(training, _MOST_EXAMPLES)
    texts = [text_since_last_answer(example.prompt) for example in examples]
    model.fit(texts, [example.answer.content.strip() for example in examples])
    return model.predict([question.text for question in questions]).tolist()


def _with_opening(question: Question, text: str) -> Conversation:
    """Returns the question's conversation with `text` before its last message."""
    *earlier, last = question.conversation.messages
    opened = replace(last, content=text + last.content, typed=None)
    return replace(question.conversation, messages=[*earlier, opened])


def prompts_with_labels(
    questions: Sequence[Question], labels: Sequence[Label], codec: Codec
) -> list[np.ndarray]:
    listed = "\n".join(label.text for label in labels)
    opening = f"Classify the text. Answer with exactly one of these labels:\n{listed}\n\nText: "
    return [np.array(codec.prompt(_with_opening(own, opening)), np.int32) for own in questions]


def shots_from(training: Sequence[Part]) -> list[Example]:
    """Returns a few training records of ordinary length, with a prompt and an answer each."""
    examples = _examples(training, _CHOSEN_AMONG) if training else []
    examples = [own for own in examples if own.prompt.messages[-1].role == "user"]
    examples.sort(key=lambda own: len(own.prompt.messages[-1].content + own.answer.content))
    start = max(len(examples) // 2 - SHOTS, 0)
    return examples[start : start + SHOTS]


def prompts_with_shots(
    questions: Sequence[Question], shots: Sequence[Example], codec: Codec
) -> list[np.ndarray]:
    """Puts the examples before each question's own turns, and after its system prompt."""
    turns = [message for shot in shots for message in (shot.prompt.messages[-1], shot.answer)]
    prompts = []
    for question in questions:
        messages = question.conversation.messages
        start = int(messages[0].role == "system")
        shown = [*messages[:start], *turns, *messages[start:]]
        prompt = codec.prompt(replace(question.conversation, messages=shown, is_pair=False))
        prompts.append(np.array(prompt, np.int32))
    return prompts
