"""Chooses among Ollama's own formats for Gemma 4, which take the place of any template there."""

from collections.abc import Callable

from finetune.errors import UserError
from finetune.tokenizer.conversation import Call, Conversation, Message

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
_EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
_SYSTEM = Message("system", "Be brief.")
_QUESTION = Message("user", "And now?")
_ANSWER = Message("assistant", "It snows.")
_CALL = Message("assistant", calls=[Call("sky", {"city": "Oslo"}, id="call1")])
_RESULT = Message("tool", "Snow", call_id="call1", name="sky")


def _prompt(thinks: bool, ending: str, with_tools: bool) -> str:
    """Returns what Ollama writes for the chats of `choose_renderer`."""
    system = ("<|think|>\n" if thinks else "") + _SYSTEM.content
    answer = _ANSWER.content
    if with_tools:
        system += _DECLARED.replace("'", '<|"|>')
        answer = _CALLED.replace("'", '<|"|>') + answer
    question = ("user", _QUESTION.content)
    turns = [("system", system), question, ("model", answer), question]
    written = "".join(f"<|turn>{role}\n{text}<turn|>\n" for role, text in turns)
    return f"<bos>{written}<|turn>model\n{ending}"


def choose_renderer(is_trained: Callable[[Conversation, str], bool]) -> tuple[list[str], bool]:
    """Returns the Modelfile's lines, and whether a chat with tools gets its trained prompt too.

    `is_trained` says whether a text is the prompt that training gives a conversation.
    """
    plain = Conversation([_SYSTEM, _QUESTION, _ANSWER, _QUESTION])
    calling = Conversation([_SYSTEM, _QUESTION, _CALL, _RESULT, _ANSWER, _QUESTION], [_TOOL])
    # Ollama turns thinking on wherever the parser knows of it.
    for renderer, parser, thinks, ending in (
        ("gemma4-small", "gemma4-no-thinking", False, ""),
        ("gemma4-large", "gemma4-no-thinking", False, _EMPTY_THOUGHT),
        ("gemma4-small", "gemma4", True, ""),
    ):
        if is_trained(plain, _prompt(thinks, ending, with_tools=False)):
            lines = [f"RENDERER {renderer}", f"PARSER {parser}"]
            return lines, is_trained(calling, _prompt(thinks, ending, with_tools=True))
    raise UserError(
        "--format ollama: Ollama writes the chats of every Gemma 4 model in Gemma's own format, "
        "and this one has another. Use --format gguf with llama-server, which runs the Jinja "
        "template itself."
    )
