"""Writes the Modelfile, once its prompts are proven to be those that training gives."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property

from finetune.errors import UserError, log, without_warnings
from finetune.export.gguf.description import Architecture, runtime_adds_bos, template_needs_space
from finetune.export.ollama.chat_format import (
    WITH_TOOLS,
    WITHOUT_THINKING,
    ChatFormat,
    FormatReader,
    Gap,
    mock_chat,
)
from finetune.export.ollama.go_template import go_template
from finetune.tokenizer.conversation import CLOSE, OPEN, Call, Conversation, Message, RecordError
from finetune.tokenizer.template import Template
from finetune.weights.base import BaseModel
from finetune.weights.merge import Provenance, Trained
from finetune.weights.provenance import shareable
from finetune.weights.served import ServingConfig, codec_of

GGUF_FILE = "model.gguf"
MODELFILE = "Modelfile"
_DEFAULT_CONTEXT = 4096  # Ollama's, on all but large GPUs. It silently truncates a longer chat.
_REMEDY = "Use --format gguf with llama-server, which runs the Jinja template itself."
_WITHOUT_A_TEMPLATE = "{{ messages | map(attribute='content') | join('\\n\\n') }}"
# The proof has other words, and more turns, than the format was read from.
_WORDS = 'Héllo, what is "7 < 12"?\n\nIt\'s {} & more'
_PADDED = " \n{}\n "
_PLAIN_CHATS = ("Q", "QAQ", "QAQAQAQ")
_CHATS_WITH_TOOLS = ("Q", "SQAQ", "QCR", "SQAQCRNR", "QCRAQCRCRAQ")

# Ollama renders Gemma 4's chats with built-in code. These check that it gives the trained prompt.
_TOOL = {
    "type": "function",
    "function": {
        "name": "sky",
        "description": "Looks it up",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
_DECLARED = (
    "<|tool>declaration:sky{description:'Looks it up',parameters:{properties:{city:{type:'STRING'}}"
    ",required:['city'],type:'OBJECT'}}<tool|>"
)
_CALLED = (
    "<|tool_call>call:sky{city:'Oslo'}<tool_call|>"
    "<|tool_response>response:sky{value:'Snow'}<tool_response|>"
)
_EMPTY_REASONING = "<|channel>thought\n<channel|>"
_SYSTEM = Message("system", "Be brief.")
_QUESTION = Message("user", "And now?")
_ANSWER = Message("assistant", "It snows.")
_CALL = Message("assistant", calls=[Call("sky", {"city": "Oslo"}, id="call1")])
_RESULT = Message("tool", "Snow", call_id="call1", name="sky")


def modelfile(
    base: BaseModel,
    architecture: Architecture,
    served: ServingConfig,
    trained: Trained | None,
    provenance: Provenance | None,
) -> str:
    """Returns the Modelfile's text. It reads no weights, so a refusal comes before the merge."""
    lines = [f"FROM ./{GGUF_FILE}"]
    prompts = _Prompts(base, served, trained)
    is_gemma4 = architecture.name == "gemma4"
    if is_gemma4:
        renderer, has_trained_tools = _gemma4_renderer(prompts.is_trained)
        lines += renderer
        if not has_trained_tools:
            _warn("Ollama's prompt differs from the trained one for tools.")
    else:
        lines += prompts.template_lines()
    if system := served.system_prompt:
        # A Go template holds it too, with any character.
        if '"""' not in system and system.replace("\n", "").replace("\t", "").isprintable():
            lines.append(f'SYSTEM """{system}"""')
        elif is_gemma4:
            raise UserError(
                "--format ollama: a Modelfile can't hold the run's system prompt, which has three "
                f"quotes in a row or a character that does not print. {_REMEDY}"
            )
    lines += [f'PARAMETER stop "{text}"' for text in _stop_texts(served)]
    # Ollama would sample, and penalise repeats even at temperature 0.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    config = shareable(provenance or {}).get("config", {})
    objective = config.get("objective", {})
    trained_length = config.get("seq_len")
    if trained_length and (objective.get("kind") == "grpo" or objective.get("on_policy")):
        trained_length += objective.get("max_tokens", 0)
    if isinstance(trained_length, int) and trained_length > _DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {min(trained_length, architecture.context_length)}")
    return "\n".join(lines) + "\n"


def _warn(warning: str) -> None:
    log.warning(f"{warning} If that matters: {_REMEDY}")


def _stop_texts(served: ServingConfig) -> list[str]:
    texts = []
    for token in served.stop_tokens:
        text = served.tokenizer.decode([token])
        if text and text.isprintable() and '"' not in text:
            texts.append(text)
        else:  # a Modelfile has no escapes
            log.warning(f"A Modelfile can't name the stop token {token}, so Ollama may pass it.")
    return texts


class _Prompts:
    """The model's prompts, as its exported template and as training write them."""

    def __init__(self, base: BaseModel, served: ServingConfig, trained: Trained | None) -> None:
        self.served = served
        self.today = date.today()
        with without_warnings():  # training has given them
            self.codec = codec_of(base, trained, self.today)

    def is_trained(self, conversation: Conversation, text: str | None) -> bool:
        """Says whether the text has the tokens that training gives the conversation."""
        messages = conversation.messages
        if self.served.system_prompt and messages[0].role != "system":
            messages = [Message("system", self.served.system_prompt), *messages]
        try:
            trained = self.codec.prompt(replace(conversation, messages=messages))
        except RecordError:
            return False
        encode = self.served.tokenizer.encode
        return text is not None and encode(text, add_special_tokens=False) == trained

    def _agrees(
        self, chat: ChatFormat, chats: tuple[str, ...], tools: int = 0, text: str = _WORDS
    ) -> bool:
        conversations = [mock_chat(letters, tools, text) for letters in chats]
        return all(self.is_trained(example, chat.render(example)) for example in conversations)

    def _template(self, name: str, today: date, **variables: bool) -> Template:
        sources = self.served.templates
        source = sources.get(name) or sources.get("default", _WITHOUT_A_TEMPLATE)
        named_tokens = self.served.tokenizer.special_tokens_map
        return Template(source, named_tokens | variables, today, "the model")

    @cached_property
    def _reader(self) -> FormatReader:
        names = {(): "default", (WITH_TOOLS,): "tool_use"}
        templates = {modes: self._template(name, self.today) for modes, name in names.items()}
        switched_off = {
            (*modes, WITHOUT_THINKING): self._template(name, self.today, enable_thinking=False)
            for modes, name in names.items()
        }
        reader = FormatReader(templates | switched_off)
        question = mock_chat("Q")
        if reader.rendered(question) == reader.rendered(question, (WITHOUT_THINKING,)):
            return FormatReader(templates)
        return reader

    def template_lines(self) -> list[str]:
        """Returns the Modelfile's template, and the parser that its answers need, if any."""
        reader = self._reader
        chat = self._plain_format()
        with_tools = reader.with_tools(chat)
        parser = None
        call_tag = None
        if with_tools and self._agrees(with_tools, _CHATS_WITH_TOOLS, tools=3):
            parser, call_tag = _how_calls_are_read(with_tools)
        if with_tools and (parser or call_tag):
            chat = with_tools
        elif self._lists_tools():
            parser = self._without_tools()

        served = self._as_served(reader.with_greetings(chat))
        source = reader.templates[()].source
        has_think_tags = CLOSE in source and parser is None
        reasoning_tags = (OPEN, CLOSE) if has_think_tags else None
        template = go_template(served, self._date(), call_tag, reasoning_tags)
        return [f'TEMPLATE """{template}"""', *([f"PARSER {parser}"] if parser else [])]

    def _plain_format(self) -> ChatFormat:
        """Returns the format of chats without tools, and warns of what it can't express."""
        chat = self._reader.plain_format()
        if chat and "default" not in self.served.templates:
            return chat
        if chat is None or not self._agrees(chat, _PLAIN_CHATS):
            is_one_wrong = chat is not None and not self._agrees(chat, ("Q",))
            what = "a question" if is_one_wrong else "a chat of several turns"
            raise UserError(
                f"--format ollama: a Modelfile can't express how this chat template writes {what}. "
                + _REMEDY
            )
        chat = self._reader.with_reasoning(chat) or chat
        gaps = []
        takes_padding = self._agrees(chat, ("QAQ",), text=_PADDED)
        if not self._agrees(chat, tuple(f"S{letters}" for letters in _PLAIN_CHATS)):
            gaps.append("a system prompt")
        elif takes_padding and not self._agrees(chat, ("SQAQ",), text=_PADDED):
            gaps.append("spaces around a system prompt")
        if not takes_padding:
            gaps.append("spaces around a message")
        if not self._agrees(chat, ("QTQ",)) and CLOSE in self._reader.templates[()].source:
            gaps.append("reasoning in an earlier answer")
        if gaps:
            _warn(f"Ollama's prompt differs from the trained one for {', and '.join(gaps)}.")
        return chat

    def _lists_tools(self) -> bool:
        conversation = mock_chat("Q", tools=1)
        is_listed = conversation.tools[0]["function"]["name"] in self._reader.rendered(conversation)
        return is_listed or self._reader.templates[(WITH_TOOLS,)].writes_calls

    def _without_tools(self) -> str | None:
        """Returns the parser for a template whose tools a Go template can't write.

        Ollama 0.30 and later then run the Jinja template, with thinking on, unless the Modelfile
        names a parser.
        """
        if self._reader.templates[()].switch_that_is_off:
            _warn("The Modelfile can't express the template's tools, so it takes none.")
            return "passthrough"
        _warn(
            "The Modelfile can't express the template's tools, so they need Ollama 0.30 or later."
        )
        return None

    def _date(self) -> str | None:
        """Returns today's date as the template writes it, if Ollama can write a date so."""
        another_day = date(2001, 2, 3)
        question = mock_chat("Q")
        then = FormatReader({(): self._template("default", another_day)}).rendered(question)
        now = self._reader.rendered(question)
        if then == now:
            return None
        if then == now.replace(self.today.isoformat(), another_day.isoformat()):
            return self.today.isoformat()
        _warn("The chat template writes the date, which in Ollama stays today's.")
        return None

    def _as_served(self, chat: ChatFormat) -> ChatFormat:
        """Adjusts the prompt's start for Ollama, which adds a BOS even where there is one."""
        bos = self.served.tokenizer.bos_token if runtime_adds_bos(self.served) else ""
        space = " " if not bos and template_needs_space(self.served) else ""
        texts = {
            gap: space + text.removeprefix(bos) if gap.before == "start" else text
            for gap, text in chat.texts.items()
        }
        return replace(chat, texts=texts)


def _how_calls_are_read(chat: ChatFormat) -> tuple[str | None, str | None]:
    """Returns Ollama's parser for these calls, or else the tag that its general one looks for.

    Both are None if Ollama can't read them.
    """
    before_call = chat.texts[Gap((WITH_TOOLS,), "question", "call")]
    before_answer = chat.texts[Gap((WITH_TOOLS,), "question", "end")]
    if before_call.endswith(" to=functions."):
        return "harmony", None
    if before_call.endswith("<tool_call>\n<function="):
        opens_reasoning = before_answer.rstrip().endswith(OPEN)
        return ("qwen3.5" if opens_reasoning else "qwen3-coder"), None
    before_arguments = chat.texts.get(Gap((WITH_TOOLS,), "call", "arguments"))
    if before_call.endswith("[TOOL_CALLS]") and before_arguments == "[ARGS]":
        return "ministral", None
    opening, brace, rest = before_call.removeprefix(before_answer).rpartition("{")
    if brace and rest.replace(" ", "") == '"name":"':
        words = opening.split()
        tag = words[-1] if words else brace
        if tag.isprintable() and not {'"', "}"} & set(tag):  # it stands in the template as it is
            return None, tag
    return None, None


def _gemma4_prompt(thinks: bool, ending: str, with_tools: bool) -> str:
    """Returns what Ollama writes for the chats of `_gemma4_renderer`."""
    system = ("<|think|>\n" if thinks else "") + _SYSTEM.content
    answer = _ANSWER.content
    if with_tools:
        system += _DECLARED.replace("'", '<|"|>')
        answer = _CALLED.replace("'", '<|"|>') + answer
    question = ("user", _QUESTION.content)
    turns = [("system", system), question, ("model", answer), question]
    written = "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in turns)
    return f"<bos>{written}<|turn>model\n{ending}"


def _gemma4_renderer(is_trained: Callable[[Conversation, str], bool]) -> tuple[list[str], bool]:
    """Returns the Modelfile's lines, and whether a chat with tools gets its trained prompt too.

    `is_trained` says whether a text is the prompt that training gives a conversation.
    """
    plain = Conversation([_SYSTEM, _QUESTION, _ANSWER, _QUESTION])
    calling = Conversation([_SYSTEM, _QUESTION, _CALL, _RESULT, _ANSWER, _QUESTION], [_TOOL])
    # Ollama turns thinking on wherever the parser knows of it.
    for renderer, parser, thinks, ending in (
        ("gemma4-small", "gemma4-no-thinking", False, ""),
        ("gemma4-large", "gemma4-no-thinking", False, _EMPTY_REASONING),
        ("gemma4-small", "gemma4", True, ""),
    ):
        if is_trained(plain, _gemma4_prompt(thinks, ending, with_tools=False)):
            lines = [f"RENDERER {renderer}", f"PARSER {parser}"]
            return lines, is_trained(calling, _gemma4_prompt(thinks, ending, with_tools=True))
    raise UserError(
        "--format ollama: Ollama writes the chats of every Gemma 4 model in Gemma's own format, "
        f"and this one has another. {_REMEDY}"
    )
