"""A chat format in the terms that a Go template can hold, and how it is read off a Jinja template.

Jinja can't be translated to Go. But a prompt is a row of pieces (a system prompt, a tool, a
question, a call's name, and so on), with a fixed text between any two kinds of piece. Those texts
are read off the renderings of mock conversations.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from finetune.tokenizer.conversation import Call, Conversation, Message
from finetune.tokenizer.template import Template

SPACES = " \t\r\n"  # what the Go template trims
EARLIER = "earlier "  # begins the kind of a piece of the model's turns before the last question
WITH_TOOLS = "tools"
WITHOUT_THINKING = "no thinking"
_PADDING = "\t "
_MARKER = "probe_"
# A mock conversation has a letter for each message: S is a system prompt, Q a question, A an
# answer, T an answer with reasoning, and R a tool's result. The others are turns with calls.
_CALLING = {  # whether it has reasoning and text, and how many arguments each call has
    "C": (False, False, [2]),
    "N": (False, False, [0]),
    "D": (False, False, [1, 0, 1]),
    "H": (True, False, [1]),
    "P": (False, True, [1]),
    "B": (True, True, [1]),
}
_PLAIN_CHATS = ("Q", "QAQ", "QAQAQ")
_REASONING_CHATS = ("QTQ",)


def _json(value: Any, **style: Any) -> str:
    return json.dumps(value, ensure_ascii=False, **style)


_JSON_STYLES: dict[str, Callable[[Any], str]] = {
    "json": _json,
    "compact json": lambda value: _json(value, separators=(",", ":")),
    "indented json": lambda value: _json(value, indent=4),
}
# go_template.py defines a template of each name.
_ENCODINGS: dict[str, Callable[[Any], str]] = {
    "plain": str,
    "trimmed": lambda text: text.strip(SPACES),
    "escaped": lambda text: _json(text)[1:-1],
    **_JSON_STYLES,
    "json value": lambda value: value if isinstance(value, str) else _json(value),
    "python value": lambda value: _json(value) if isinstance(value, list | dict) else str(value),
    "typescript": lambda tool: _TYPESCRIPT.replace("NAME", tool["name"]),
}
_TYPESCRIPT = """\
// Looks it up
type NAME = (_: {
// Its name
city: string,
days?: number[],
unit?: "C" | "F",
}) => any;"""


def _mock_tool(name: str) -> dict[str, Any]:
    """Returns a tool's declaration, with its keys in the order that Ollama gives them."""
    properties = {
        "city": {"type": "string", "description": "Its name"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "unit": {"type": "string", "enum": ["C", "F"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": "Looks it up", "parameters": parameters}
    return {"type": "function", "function": function}


class Piece(NamedTuple):
    kind: str  # such as "question". Modelfiles hold these words, with "thought" for reasoning.
    value: Any


class Gap(NamedTuple):
    """A place between two kinds of piece. The first may be "start", and the second "end"."""

    modes: tuple[str, ...]
    before: str
    after: str


@dataclass(frozen=True)
class ChatFormat:
    first: tuple[str, ...] = ("system",)  # which of "system" and "tool" open the prompt, in order
    late: tuple[str, ...] = ()  # and which go before the last question, as in Mistral's v3
    encodings: dict[str, str] = field(default_factory=dict)  # by kind, for those that are written
    wraps_tools: bool = True  # a tool is {"type": "function", "function": ...}
    texts: dict[Gap, str] = field(default_factory=dict)

    @property
    def takes_tools(self) -> bool:
        return any(WITH_TOOLS in gap.modes for gap in self.texts)

    @property
    def can_stop_thinking(self) -> bool:
        return any(WITHOUT_THINKING in gap.modes for gap in self.texts)

    def pieces(self, conversation: Conversation) -> list[Piece]:
        """Returns a conversation's pieces, in the order in which the Go template writes them."""
        messages = conversation.messages
        tools = [tool if self.wraps_tools else tool["function"] for tool in conversation.tools]
        systems = [message.content for message in messages if message.role == "system"]
        outside: dict[str, list[Any]] = {"system": systems, "tool": tools}
        last_question = max(index for index, turn in enumerate(messages) if turn.role == "user")
        pieces = [Piece(kind, value) for kind in self.first for value in outside[kind]]
        for index, message in enumerate(messages):
            if index == last_question:
                pieces += [Piece(kind, value) for kind in self.late for value in outside[kind]]
            if message.role == "user":
                pieces.append(Piece("question", message.content))
            elif message.role != "system":
                when = EARLIER if index < last_question else ""
                pieces += [Piece(when + kind, value) for kind, value in _parts_of(message)]
        return [piece for piece in pieces if piece.kind in self.encodings]

    def written(self, piece: Piece) -> str:
        return _ENCODINGS[self.encodings[piece.kind]](piece.value)

    def render(self, conversation: Conversation) -> str | None:
        """Returns what the Go template gives, or None where it fails."""
        modes = (WITH_TOOLS,) if conversation.tools else ()
        pieces = self.pieces(conversation)
        texts = [self.texts.get(gap) for gap in _gaps(modes, pieces)]
        if None in texts:
            return None
        written = [*map(self.written, pieces), ""]
        return "".join(f"{text}{piece}" for text, piece in zip(texts, written, strict=True))


def _parts_of(message: Message) -> Iterator[Piece]:
    """Yields every piece that some template writes of an answer or a tool's result."""
    if message.role == "tool":
        yield Piece("caller", message.name)
        yield Piece("result", message.content)
        return
    if message.reasoning:
        yield Piece("thought before calls" if message.calls else "thought", message.reasoning)
    if not message.calls:
        yield Piece("answer", message.content)
    elif message.content:
        yield Piece("text before calls", message.content)
    for call in message.calls:
        yield Piece("call", call.name)
        yield Piece("arguments", call.arguments)
        for key, value in call.arguments.items():
            yield Piece("key", key)
            yield Piece("value", value)


def _gaps(modes: tuple[str, ...], pieces: list[Piece]) -> list[Gap]:
    kinds = ["start", *(piece.kind for piece in pieces), "end"]
    return [Gap(modes, before, after) for before, after in itertools.pairwise(kinds)]


def _chats_with_calls() -> Iterator[str]:
    for letter, (_, _, calls) in _CALLING.items():
        turn = letter + "R" * len(calls)
        for chat in ("QX", "QCRX", "QXAQ", "QXTQ", "QCRXAQ", "QXQ", "QAQX"):
            yield chat.replace("X", turn)


def mock_chat(letters: str, tools: int = 0, text: str = "{}") -> Conversation:
    """Returns a conversation whose every piece has a unique marker, in place of `{}` in `text`."""
    numbers = itertools.count()

    def marker() -> str:
        return f"{_MARKER}{next(numbers):02}"

    def words() -> str:
        return text.format(marker())

    messages = []
    waiting: list[Call] = []
    for letter in letters:
        if letter == "R":
            call = waiting.pop(0)
            messages.append(Message("tool", words(), call_id=call.id, name=call.name))
        elif letter in _CALLING:
            has_reasoning, has_text, counts = _CALLING[letter]
            for count in counts:
                arguments = {marker(): marker() for _ in range(count)}
                waiting.append(Call(marker(), arguments, id=f"{next(numbers):09}"))
            content = words() if has_text else ""
            reasoning = words() if has_reasoning else ""
            messages.append(Message("assistant", content, list(waiting), reasoning=reasoning))
        else:
            role = {"S": "system", "Q": "user"}.get(letter, "assistant")
            messages.append(Message(role, words(), reasoning=words() if letter == "T" else ""))
    return Conversation(messages, [_mock_tool(marker()) for _ in range(tools)])


@dataclass(frozen=True)
class FormatReader:
    """Reads a format off a template, which may be another one in each mode."""

    templates: dict[tuple[str, ...], Template]  # by modes

    def rendered(self, conversation: Conversation, modes: tuple[str, ...] = ()) -> str:
        """Returns the prompt, which is empty if the template refuses the conversation."""
        if conversation.tools and WITH_TOOLS not in modes:
            modes = (WITH_TOOLS, *modes)
        template = self.templates[modes]
        messages = template.messages(conversation.messages)
        return template.try_render(messages, conversation.tools, prompt=True)

    def plain_format(self) -> ChatFormat | None:
        """Returns the format of plain chats, or None if the texts between messages vary."""
        kinds = {"system": "SQ", "question": "Q", f"{EARLIER}answer": "QAQ"}
        chat = self._with_encodings(ChatFormat(), kinds, tools=0)
        if not {"question", f"{EARLIER}answer"} <= chat.encodings.keys():
            return None
        chat = self._with_order(chat, tools=0)
        plain = self._with_texts(chat, _PLAIN_CHATS, systems=("",), tools=(0,))
        if plain is None:
            return None
        with_system = self._with_texts(plain, _PLAIN_CHATS, systems=("S",), tools=(0,))
        if with_system is None or with_system.render(mock_chat("SQ")) is None:
            return _with_system_before_the_question(plain)
        return with_system

    def with_greetings(self, chat: ChatFormat) -> ChatFormat:
        """Adds chats that the model opens, if the template writes them with the same texts."""
        tools = (0, 2) if chat.takes_tools else (0,)
        return self._with_texts(chat, ("AQ",), systems=("", "S"), tools=tools) or chat

    def with_reasoning(self, chat: ChatFormat) -> ChatFormat | None:
        chat = self._with_encodings(chat, {f"{EARLIER}thought": "QTQ"}, tools=0)
        return self._with_texts(chat, _REASONING_CHATS, systems=("",), tools=(0,))

    def with_tools(self, chat: ChatFormat) -> ChatFormat | None:
        """Adds tools, calls and results. Returns None if no known encoding writes them."""
        kinds = {"thought before calls": "QHR", "text before calls": "QPR", "result": "QCR"}
        kinds |= {EARLIER + kind: f"{letters}AQ" for kind, letters in kinds.items()}
        chat = self._with_encodings(chat, kinds, tools=1)
        declaring = self._with_declarations(chat)
        calling = declaring and self._with_calls(declaring)
        if calling is None:
            return None
        chats = (*_PLAIN_CHATS, *_REASONING_CHATS, *_chats_with_calls())
        ordered = self._with_order(calling, tools=1)
        return self._with_texts(ordered, chats, systems=("", "S"), tools=(0, 2))

    def _with_encodings(self, chat: ChatFormat, chats: dict[str, str], tools: int) -> ChatFormat:
        """Finds how each kind of text is written, in a mock chat that has one."""
        encodings = dict(chat.encodings)
        for kind, letters in chats.items():
            conversation = mock_chat(letters, tools, f'{_PADDING}"{{}}"{_PADDING}')
            text = self.rendered(conversation)
            (piece, *_) = replace(chat, encodings={kind: "plain"}).pieces(conversation)
            for name in ("plain", "escaped", "trimmed"):
                if _ENCODINGS[name](piece.value) in text:
                    encodings[kind] = name
                    break
        return replace(chat, encodings=encodings)

    def _with_declarations(self, chat: ChatFormat) -> ChatFormat | None:
        conversation = mock_chat("Q", tools=1)
        text = self.rendered(conversation)
        (tool,) = conversation.tools
        candidates = [(name, wraps) for wraps in (True, False) for name in _JSON_STYLES]
        for name, wraps in [*candidates, ("typescript", False)]:
            if _ENCODINGS[name](tool if wraps else tool["function"]) in text:
                return replace(chat, encodings=chat.encodings | {"tool": name}, wraps_tools=wraps)
        return None

    def _with_calls(self, chat: ChatFormat) -> ChatFormat | None:
        conversation = mock_chat("QCR", tools=1)
        (call,) = conversation.messages[1].calls
        call.arguments = {f"{_MARKER}list": [1, "a"], f"{_MARKER}switch": True}
        text = self.rendered(conversation)
        if call.name not in text:
            return None
        encodings = {"call": "plain"}
        if text.count(call.name) > 1:
            encodings["caller"] = "plain"
        styles = [name for name in _JSON_STYLES if _ENCODINGS[name](call.arguments) in text]
        if styles:
            encodings["arguments"] = styles[0]
        else:
            is_python = "True" in text.partition(f"{_MARKER}switch")[2]
            encodings |= {"key": "plain", "value": "python value" if is_python else "json value"}
        encodings |= {EARLIER + kind: name for kind, name in encodings.items()}
        return replace(chat, encodings=chat.encodings | encodings)

    def _with_order(self, chat: ChatFormat, tools: int) -> ChatFormat:
        """Finds where the system prompt and the tools go."""
        conversation = mock_chat("SQAQ", tools)
        text = self.rendered(conversation)
        system, _, answer, _ = (text.find(message.content) for message in conversation.messages)
        places = {"system": system}
        if tools:
            places["tool"] = text.find(conversation.tools[0]["function"]["name"])
        kinds = sorted(places, key=places.__getitem__)
        late = tuple(kind for kind in kinds if places[kind] > answer)
        return replace(chat, first=tuple(kind for kind in kinds if kind not in late), late=late)

    def _with_texts(
        self,
        chat: ChatFormat,
        chats: tuple[str, ...],
        systems: tuple[str, ...],
        tools: tuple[int, ...],
    ) -> ChatFormat | None:
        """Adds the gaps' texts in these chats. Returns None if two chats disagree on one.

        A chat that the template refuses, or of which it writes other pieces, adds nothing. Its gaps
        may then have no text, and Ollama fails on such a chat too.
        """
        texts = dict(chat.texts)
        for modes, count in itertools.product(self.templates, tools):
            if (WITH_TOOLS in modes) != bool(count):
                continue
            for system, letters in itertools.product(systems, chats):
                conversation = mock_chat(system + letters, count)
                pieces = chat.pieces(conversation)
                found = _texts_around(
                    self.rendered(conversation, modes), [*map(chat.written, pieces)]
                )
                for gap, text in zip(_gaps(modes, pieces), found, strict=False):
                    if texts.setdefault(gap, text) != text:
                        return None
        return replace(chat, texts=texts)


def _texts_around(text: str, pieces: list[str]) -> list[str]:
    """Returns what lies before, between and after the pieces, or nothing unless all are found."""
    gaps = []
    for piece in pieces:
        before, found, text = text.partition(piece)
        if not found:
            return []
        gaps.append(before)
    gaps.append(text)
    return [] if any(_MARKER in gap for gap in gaps) else gaps


def _with_system_before_the_question(chat: ChatFormat) -> ChatFormat:
    """Opens the first question with the system prompt, if the template drops or changes that."""
    texts = dict(chat.texts)
    for gap, text in chat.texts.items():
        if (gap.before, gap.after) == ("start", "question"):
            texts[gap._replace(after="system")] = text
            texts[gap._replace(before="system")] = "\n\n"
    encodings = chat.encodings | {"system": "plain"}
    return replace(chat, first=("system",), late=(), encodings=encodings, texts=texts)
