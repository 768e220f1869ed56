"""Writes the Modelfile that makes Ollama serve a GGUF file as it was trained."""

from dataclasses import replace

from finetune.errors import log, without_warnings
from finetune.tokenizer.opening import open_codec
from finetune.weights.families import FAMILIES
from finetune.weights.formats.gguf_vocabulary import runtime_adds_bos, template_needs_space
from finetune.weights.formats.hf_config import context_length
from finetune.weights.formats.ollama_chat import SPACES, ChatFormat, proven_format
from finetune.weights.formats.served import Served
from finetune.weights.merge import AdapterInfo, Provenance
from finetune.weights.native import NativeModel

GGUF_FILE = "model.gguf"
MODELFILE = "Modelfile"
_USUAL_CONTEXT = 4096  # Ollama's, on all but large cards. It cuts a longer chat without a word.
_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", '"': r"\"", "\\": r"\\"}

# Ollama's templates have no function to trim and no arithmetic. `len (slice . 1)` is one less.
_TRIM = """\
{{- define "trimmed" }}
  {{- $text := . }}
  {{- range len $text }}
    {{- if eq (slice $text 0 1) SPACES }}{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}
  {{- end }}
  {{- range len $text }}
    {{- $last := len (slice $text 1) }}
    {{- if eq (slice $text $last) SPACES }}{{ $text = slice $text 0 $last }}
    {{- else }}{{ break }}{{ end }}
  {{- end }}
  {{- $text }}
{{- end }}"""


def modelfile(
    base: NativeModel, served: Served, info: AdapterInfo, provenance: Provenance | None
) -> str:
    """Reads no weights, so a refusal comes before the merge."""
    with without_warnings():  # training has given them
        codec = open_codec(
            base.files,
            info.chat_template,
            template_kwargs=info.chat_template_kwargs,
            tokenizer=info.tokenizer,
        )
    drops_thoughts = FAMILIES[base.family].gguf == "qwen3"
    chat, warnings = proven_format(served, codec, drops_thoughts)
    for warning in warnings:
        log.warning(warning)

    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{go_template(_as_served(chat, served))}"""']
    lines += [f'PARAMETER stop "{text}"' for text in _stop_texts(served)]
    # Ollama would sample, and penalise repeats even at temperature 0.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    trained_length = (provenance or {}).get("config", {}).get("seq_len")
    if isinstance(trained_length, int) and trained_length > _USUAL_CONTEXT:
        lines.append(f"PARAMETER num_ctx {min(trained_length, context_length(base))}")
    return "\n".join(lines) + "\n"


def _as_served(chat: ChatFormat, served: Served) -> ChatFormat:
    """Ollama adds the file's BOS even to a prompt that starts with one."""

    def start(text: str) -> str:
        if runtime_adds_bos(served):
            return text.removeprefix(served.tokenizer.bos_token)
        if template_needs_space(served):
            return f" {text}"
        return text

    return replace(chat, opening=start(chat.opening), before_system=start(chat.before_system))


def _stop_texts(served: Served) -> list[str]:
    texts = []
    for token in served.stop_tokens:
        text = served.tokenizer.decode([token])
        if text and text.isprintable() and '"' not in text:
            texts.append(text)
        else:  # a Modelfile has no escapes
            log.warning(f"A Modelfile can't name the stop token {token}, so Ollama may pass it.")
    return texts


def _quoted(text: str) -> str:
    """As a Go string, in which neither braces nor quotes can end the template."""
    characters = []
    for character in text:
        if character in _ESCAPES:
            characters.append(_ESCAPES[character])
        elif character.isprintable():
            characters.append(character)
        else:  # the Modelfile's parser would drop it
            characters.append(f"\\U{ord(character):08x}")
    return '"' + "".join(characters) + '"'


def _action(code: str) -> str:
    return "{{- " + code + " }}"


def go_template(chat: ChatFormat) -> str:
    """It never names .Tools or .Thinking, so Ollama refuses the requests that need them."""

    def text(fixed: str) -> str:
        return _action(_quoted(fixed))

    def content(role: str, value: str) -> str:
        return _action(f'template "trimmed" {value}' if role in chat.trimmed else value)

    system = content("system", "$.System") + text(chat.after_system)
    lines = []
    if chat.trimmed:
        lines.append(_TRIM.replace("SPACES", " ".join(map(_quoted, SPACES))))
    if chat.system_is_last:
        lines.append(text(chat.opening))
    else:
        lines.append("{{- if $.System }}" + text(chat.before_system) + system)
        lines.append("{{- else }}" + text(chat.opening) + "{{- end }}")
    lines += [
        '{{- $role := "" }}',
        "{{- $last := 0 }}{{ $last_question := 0 }}",
        "{{- range $index, $message := .Messages }}",
        '  {{- if ne .Role "system" }}{{ $last = $index }}{{ end }}',
        '  {{- if eq .Role "user" }}{{ $last_question = $index }}{{ end }}',
        "{{- end }}",
        "{{- range $index, $message := .Messages }}",
        '  {{- if eq .Role "system" }}{{ continue }}{{ end }}',
        '  {{- if or .ToolCalls (not (eq .Role "user" "assistant")) }}',
        '    {{- template "for tools, which this Modelfile cannot express" . }}',
        "  {{- else if eq .Role $role }}" + text("\n\n"),
        '  {{- else if eq .Role "user" }}',
        "    {{- if $role }}" + text(chat.before_question) + "{{- end }}",
        # An answer at the end is one for the model to continue.
        "  {{- else if eq $index $last }}" + text(chat.closing),
        "  {{- else }}" + text(chat.before_answer),
        "  {{- end }}",
    ]
    if chat.system_is_last:
        lines.append("  {{- if and $.System (eq $index $last_question) }}" + system + "{{- end }}")
    lines += [
        '  {{- if eq .Role "user" }}' + content("user", ".Content"),
        "  {{- else }}" + content("assistant", ".Content") + "{{- end }}",
        "  {{- $role = .Role }}",
        "{{- end }}",
        '{{- if ne $role "assistant" }}' + text(chat.closing) + "{{- end }}",
    ]
    return "\n".join(lines)
