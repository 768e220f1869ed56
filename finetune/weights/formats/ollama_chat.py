"""Learns a chat format from made-up conversations, and proves it against the training codec.

Ollama takes a Go template, and Jinja can't be translated to that. But a plain chat is its
messages with fixed text between them, and that text can be read off a rendering.
"""

import re
from dataclasses import dataclass, replace
from datetime import date

from finetune.errors import UserError
from finetune.tokenizer import probes
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.tokenizer.template import Template
from finetune.weights.formats.served import Served

SPACES = " \t\r\n"  # what the Go template trims
_REMEDY = "Use --format gguf with llama-server, which runs the Jinja template itself."
_SYSTEM = Message("system", "probe_0_text")
_CHAT = [
    Message("user", "probe_1_text"),
    Message("assistant", "probe_2_text"),
    Message("user", "probe_3_text"),
]
# For the proof: other words and more turns than the format was learned from.
_OTHER_SYSTEM = Message("system", "Answer in few words.\nBe kind.")
_OTHER_CHAT = [
    Message("user", 'Héllo, what is "7 < 12" & why?'),
    Message("assistant", "It's true.\n\nSeven is less."),
    Message("user", "And 30?"),
    Message("assistant", "More"),
    Message("user", "Thank you!"),
]


@dataclass(frozen=True)
class ChatFormat:
    """The text around the messages. The defaults are those of a model without a template."""

    opening: str = ""  # up to the first question, with any default system prompt
    before_system: str = ""  # with a system prompt, these two take the opening's place
    after_system: str = "\n\n"
    system_is_last: bool = False  # it goes before the last question, as in Mistral's v3
    before_answer: str = "\n\n"
    before_question: str = "\n\n"
    closing: str = ""  # from the last question to where the model answers
    trimmed: tuple[str, ...] = ()  # the roles whose text loses the spaces around it

    def render(self, messages: list[Message]) -> str:
        """What ollama.py's Go template gives, for turns that alternate and end in a question."""
        texts = []
        for message in messages:
            is_trimmed = message.role in self.trimmed
            texts.append(message.content.strip(SPACES) if is_trimmed else message.content)
        prompt = self.opening
        if messages[0].role == "system":
            system = texts.pop(0) + self.after_system
            if self.system_is_last:
                texts[-1] = system + texts[-1]
            else:
                prompt = self.before_system + system
        prompt += texts[0]
        for answer, question in zip(texts[1::2], texts[2::2], strict=True):
            prompt += self.before_answer + answer + self.before_question + question
        return prompt + self.closing


def proven_format(
    served: Served, codec: Codec, drops_thoughts: bool
) -> tuple[ChatFormat, list[str]]:
    """With a warning for each thing that it can't express. A plain chat must be right.

    With `drops_thoughts`, Ollama itself takes the reasoning out of earlier answers.
    """
    if "default" not in served.templates:
        return ChatFormat(), []
    template = _template(served, date.today())
    chat = _learned(template)

    def agrees(messages: list[Message]) -> bool:
        try:
            trained = codec.prompt(Conversation(messages))
        except RecordError:
            return False
        return served.tokenizer.encode(chat.render(messages), add_special_tokens=False) == trained

    chats = [_OTHER_CHAT[:1], _OTHER_CHAT[:3], _OTHER_CHAT]
    if not agrees(chats[0]):
        raise _refusal("a question")
    if not all(map(agrees, chats)):
        raise _refusal("a chat of several turns")

    gaps = []
    if not all(agrees([_OTHER_SYSTEM, *messages]) for messages in chats):
        gaps.append("a system prompt")
    elif not agrees([_padded(_OTHER_SYSTEM), *_OTHER_CHAT]):
        gaps.append("spaces around a system prompt")
    if not agrees([_padded(message) for message in _OTHER_CHAT]):
        gaps.append("spaces around a message")
    thought = Message("assistant", "<think>\nLet me see.\n</think>\n\nYes.")
    if not drops_thoughts and not agrees([_OTHER_CHAT[0], thought, _OTHER_CHAT[2]]):
        gaps.append("reasoning in an earlier answer")
    warnings = []
    if gaps:
        warnings.append(f"Ollama's prompt differs from the trained one for {', and '.join(gaps)}.")
    if _rendered(template, _CHAT) != _rendered(_template(served, date(2001, 2, 3)), _CHAT):
        warnings.append("The chat template writes the date, which in Ollama stays today's.")
    if template.writes_calls or "tool_use" in served.templates or _lists_tools(template):
        warnings.append("The Modelfile can't express the template's tools, so it takes none.")
    return chat, [f"{warning} If that matters: {_REMEDY}" for warning in warnings]


def _template(served: Served, today: date) -> Template:
    variables = served.tokenizer.special_tokens_map
    return Template(served.templates["default"], variables, today, "the model")


def _lists_tools(template: Template) -> bool:
    text = template.try_render(template.messages(_CHAT[:1]), [probes.TOOL], prompt=True)
    return probes.TOOL_NAME in text


def _refusal(what: str) -> UserError:
    return UserError(
        f"--format ollama: a Modelfile can't express how this chat template writes {what}. "
        + _REMEDY
    )


def _padded(message: Message) -> Message:
    return replace(message, content=f" \n{message.content}\n ")


def _rendered(template: Template, messages: list[Message]) -> str:
    return template.try_render(template.messages(messages), [], prompt=True)


def _around(text: str, messages: list[Message]) -> list[str] | None:
    """What lies before, between and after them. None unless each comes once, in this order."""
    pieces = re.split(r"(probe_\d_text)", text)
    if pieces[1::2] != [message.content for message in messages]:
        return None
    return pieces[::2]


def _learned(template: Template) -> ChatFormat:
    pieces = _around(_rendered(template, _CHAT), _CHAT)
    if pieces is None:
        raise _refusal("a chat of several turns")
    opening, before_answer, before_question, closing = pieces
    chat = ChatFormat(
        opening=opening,
        before_system=opening,  # where the template takes none, it leads the first question
        before_answer=before_answer,
        before_question=before_question,
        closing=closing,
    )
    messages = [_SYSTEM, *_CHAT]
    with_system = _rendered(template, messages)
    if pieces := _around(with_system, messages):
        chat = replace(chat, before_system=pieces[0], after_system=pieces[1])
    elif pieces := _around(with_system, [*_CHAT[:2], _SYSTEM, _CHAT[2]]):
        chat = replace(chat, system_is_last=True, after_system=pieces[3])
    else:
        messages = _CHAT

    trimmed = []
    for role in dict.fromkeys(message.role for message in messages):
        padded = [_padded(message) if message.role == role else message for message in messages]
        if _rendered(template, padded) == _rendered(template, messages):
            trimmed.append(role)
    return replace(chat, trimmed=tuple(trimmed))
