"""Writes a chat format as the Go template that Ollama renders.

Ollama's templates have no arithmetic, and no function that changes a text. So they go through a
text byte by byte with `slice`, and `len (slice . 1)` stands for one less than its length.
"""

from collections import defaultdict
from collections.abc import Iterator

from finetune.export.ollama.chat_format import (
    EARLIER,
    SPACES,
    WITH_TOOLS,
    WITHOUT_THINKING,
    ChatFormat,
)

_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", '"': r"\"", "\\": r"\\"}

_TRIMMED = """\
{{- $text := . }}
{{- range len $text }}
  {{- if eq (slice $text 0 1) SPACES }}{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}
{{- end }}
{{- range len $text }}
  {{- $last := len (slice $text 1) }}
  {{- if eq (slice $text $last) SPACES }}{{ $text = slice $text 0 $last }}
  {{- else }}{{ break }}{{ end }}
{{- end }}
{{- $text }}"""

# Writes Go's JSON as Python would. Go writes no spaces, and escapes what HTML would misread.
_RESPACED = r"""
{{- $rest := . }}{{ $in_text := false }}{{ $indent := "" }}
{{- range len . }}
  {{- if not $rest }}{{ break }}{{ end }}
  {{- $next := slice $rest 0 1 }}
  {{- if eq $next "\\" }}
    {{- $next = slice $rest 0 2 }}{{ if eq $next "\\u" }}{{ $next = slice $rest 0 6 }}{{ end }}
  {{- else if and (not $in_text) (eq $next "{" "[") }}
    {{- if eq (slice $rest 1 2) "}" "]" }}{{ $next = slice $rest 0 2 }}{{ end }}
  {{- end }}
  {{- $rest = slice $rest (len $next) }}
  {{- if eq $next "\"" }}{{ $in_text = not $in_text }}{{ QUOTE }}
  {{- else if eq $next "\\u003c" }}{{ "<" }}
  {{- else if eq $next "\\u003e" }}{{ ">" }}
  {{- else if eq $next "\\u0026" }}{{ "&" }}
  {{- else if eq $next "\\u2028" }}{{ "\u2028" }}
  {{- else if eq $next "\\u2029" }}{{ "\u2029" }}
  {{- else if $in_text }}{{ $next }}
  {{- else if eq $next ":" }}{{ COLON }}
  {{- else if eq $next "," }}{{ print COMMA NEWLINE $indent }}
  {{- else if eq $next "{" "[" }}{{ $indent = print $indent STEP }}{{ print $next NEWLINE $indent }}
  {{- else if eq $next "}" "]" }}
    {{- $indent = slice $indent (len STEP) }}{{ print NEWLINE $indent $next }}
  {{- else }}{{ $next }}
  {{- end }}
{{- end }}"""

_JSON_VALUE = """\
{{- if eq (printf "%T" .) "string" }}{{ . }}{{ else }}{{ template "json" (json .) }}{{ end }}"""

_PYTHON_VALUE = """\
{{- $json := json . }}
{{- if eq $json "true" }}True
{{- else if eq $json "false" }}False
{{- else if eq $json "null" }}None
{{- else }}{{ template "json value" . }}{{ end }}"""

# A parameter's type, as gpt-oss declares it.
_TYPESCRIPT_TYPE = r"""
{{- $type := print .Type }}
{{- if gt (len .Type) 1 }}
  {{- range $index, $own := .Type }}{{ if $index }}{{ " | " }}{{ end }}{{ $own }}{{ end }}
{{- else if eq $type "array" }}
  {{- $item := "" }}{{ if .Items }}{{ $item = print (index .Items "type") }}{{ end }}
  {{- if eq $item "string" "number" "boolean" }}{{ $item }}[]
  {{- else if eq $item "integer" }}number[]
  {{- else if and (eq $item "object") (not (index .Items "properties")) }}object[]
  {{- else }}any[]{{ end }}
{{- else if and (eq $type "string") .Enum }}
  {{- range $index, $own := .Enum }}{{ if $index }}{{ " | " }}{{ end }}
    {{- print "\"" $own "\"" }}
  {{- end }}
{{- else if eq $type "string" "number" "boolean" }}{{ $type }}
{{- else if eq $type "integer" }}number
{{- else if and (eq $type "object") .Properties.Len }}
  {{- $required := .Required }}{{ $separator := "" }}{{ "{\n" }}
  {{- range $key, $value := .Properties.All }}
    {{- $mark := "?" }}{{ range $required }}{{ if eq . $key }}{{ $mark = "" }}{{ end }}{{ end }}
    {{- print $separator $key $mark ": \n                " }}{{ template "type" $value }}
    {{- $separator = ", " }}
  {{- end }}{{ "}" }}
{{- else if eq $type "object" }}object
{{- else }}any{{ end }}"""


def _quoted(text: str) -> str:
    """Returns a Go string, in which neither braces nor quotes can end the template."""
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


def _block(opening: str, *body: str) -> str:
    indented = [f"  {line}" for part in body for line in part.splitlines() if line]
    return "\n".join([_action(opening), *indented, _action("end")])


def _respaced(
    colon: str = ": ", comma: str = ", ", step: str = "", newline: str = "", quote: str = '"'
) -> str:
    source = _RESPACED
    texts = {"COLON": colon, "COMMA": comma, "STEP": step, "NEWLINE": newline, "QUOTE": quote}
    for name, text in texts.items():
        source = source.replace(name, _quoted(text))
    return source


def _for_each_entry(entries: str, body: str) -> str:
    """Runs `body` with $key, $value and $is_required, for the keys of $required first.

    Ollama has lost the order of a request's keys, and this order is most often the trained one.
    """
    chosen = _block(f"range $key, $value := {entries}", _block("if eq $key $wanted", body))
    others = _block(
        f"range $key, $value := {entries}",
        _action("$is_required := false"),
        "{{- range $required }}{{ if eq . $key }}{{ $is_required = true }}{{ end }}{{ end }}",
        _block("if not $is_required", body),
    )
    required = _block("range $wanted := $required", _action("$is_required := true"), chosen)
    return f"{required}\n{others}"


def _as_json_object(entries: str) -> str:
    """Leaves the entries as JSON in $object."""
    add = '{{- $object = print $object $separator (json $key) ":" (json $value) }}'
    return "\n".join(
        [
            '{{- $object := "{" }}{{ $separator := "" }}',
            _for_each_entry(entries, add + '{{ $separator = "," }}'),
            '{{- $object = print $object "}" }}',
        ]
    )


def _json_tool(chat: ChatFormat) -> str:
    """Declares a tool. Go's own JSON would put `required` before `properties`."""
    lines = [
        _action("$required := .Function.Parameters.Required"),
        _as_json_object("$.Function.Parameters.Properties"),
        r'{{- $json := print "{\"name\":" (json .Function.Name) }}',
        r'{{- with .Function.Description }}{{ $json = print $json ",\"description\":" (json .) }}',
        "{{- end }}",
        _block(
            "with .Function.Parameters",
            _block(
                "if or .Type .Properties",
                r'{{- $json = print $json ",\"parameters\":{\"type\":" (json .Type) }}',
                r'{{- $json = print $json ",\"properties\":" $object }}',
                r'{{- if ne (json .Required) "null" }}',
                r'  {{- $json = print $json ",\"required\":" (json .Required) }}',
                "{{- end }}",
                '{{- $json = print $json "}" }}',
            ),
        ),
        '{{- $json = print $json "}" }}',
    ]
    if chat.wraps_tools:
        lines.append(r'{{- $json = print "{\"type\":\"function\",\"function\":" $json "}" }}')
    lines.append(_action(f'template "{chat.encodings["tool"]}" $json'))
    return "\n".join(lines)


def _typescript_tool() -> str:
    parameter = "\n".join(
        [
            r'{{- with $value.Description }}{{ print "// " . "\n" }}{{ end }}',
            '{{- $key }}{{ if not $is_required }}?{{ end }}{{ ": " }}',
            r'{{- template "type" $value }}{{ ",\n" }}',
        ]
    )
    return "\n".join(
        [
            r'{{- print "// " .Function.Description "\ntype " .Function.Name " = " }}',
            "{{- $required := .Function.Parameters.Required }}",
            "{{- $properties := .Function.Parameters.Properties }}",
            r'{{- if $properties }}{{ "(_: {\n" }}',
            _for_each_entry("$properties", parameter),
            '{{- "}) => any;" }}{{ else }}{{ "() => any;" }}{{ end }}',
        ]
    )


def _definitions(chat: ChatFormat) -> Iterator[str]:
    """Yields the template of each encoding that the format uses, and those that these use."""
    used = set(chat.encodings.values())
    sources = {
        "trimmed": _TRIMMED.replace("SPACES", " ".join(map(_quoted, SPACES))),
        "escaped": _respaced(quote=""),
        "json": _respaced(),
        "compact json": _respaced(colon=":", comma=","),
        "indented json": _respaced(comma=",", step="    ", newline="\n"),
        "json value": _JSON_VALUE,
        "python value": _PYTHON_VALUE,
    }
    if "value" in chat.encodings:
        used |= {"json", "json value"}
    for name, source in sources.items():
        if name in used:
            yield _block(f'define "{name}"', source)
    if "typescript" in used:
        yield _block('define "type"', _TYPESCRIPT_TYPE)
        yield _block('define "tool"', _typescript_tool())
    elif "tool" in chat.encodings:
        yield _block('define "tool"', _json_tool(chat))


def _text_between(chat: ChatFormat, today: str | None) -> str:
    """Defines the template that writes a gap's text, given the gap's name."""
    names_by_text = defaultdict(list)
    for gap, text in chat.texts.items():
        modes = "".join(f"{mode}: " for mode in gap.modes)
        names_by_text[text].append(_quoted(f"{modes}{gap.before} > {gap.after}"))
    lines = []
    for number, (text, names) in enumerate(names_by_text.items()):
        parts = text.split(today) if today else [text]
        lines.append(_action(f"{'else if' if number else 'if'} eq . {' '.join(names)}"))
        lines.append("  " + _action("currentDate").join(_action(_quoted(part)) for part in parts))
    # Ollama has no function that fails, but it names a template that is missing.
    failure = "for these tools, calls or turns, which this Modelfile cannot write"
    lines.append("{{- else }}{{ template " + _quoted(failure) + " . }}{{ end }}")
    return _block('define "between"', *lines)


def _gap_before(kind: str) -> str:
    """Writes the text that comes before a piece. `kind` is a Go expression."""
    gap = _action(f'template "between" (print $modes $before " > " {kind})')
    return gap + _action(f"$before = {kind}")


def _piece(chat: ChatFormat, kind: str, value: str) -> str:
    """Writes a piece, if the format has that kind. `value` is a Go expression."""
    encoding = chat.encodings.get(kind)
    if encoding is None:
        return ""
    if kind == "tool":
        code = f'template "tool" {value}'
    elif encoding == "plain":
        code = value
    elif encoding == "escaped":
        code = f'template "escaped" (json {value})'
    else:
        code = f'template "{encoding}" {value}'
    return _gap_before(_quoted(kind)) + _action(code)


def _outside_the_turns(chat: ChatFormat, kinds: tuple[str, ...]) -> str:
    blocks = {
        "system": _block("if $.System", _piece(chat, "system", "$.System")),
        "tool": _block("range $.Tools", _piece(chat, "tool", ".")),
    }
    return "\n".join(blocks[kind] for kind in kinds)


def _calls(chat: ChatFormat, when: str) -> str:
    if not chat.takes_tools:
        return _gap_before('"call"')  # which fails
    if "arguments" in chat.encodings:
        arguments = _as_json_object("$call.Function.Arguments")
        arguments += "\n" + _piece(chat, f"{when}arguments", "$object")
    else:
        entry = _piece(chat, f"{when}key", "$key") + "\n" + _piece(chat, f"{when}value", "$value")
        arguments = _for_each_entry("$call.Function.Arguments", entry)
    return _block(
        "range $call := $message.ToolCalls",
        _action("$caller = $call.Function.Name"),
        _action("$required := slice $.Messages 0 0"),  # an empty list
        _block(
            "range $.Tools",
            _block(
                "if eq .Function.Name $caller", "{{- $required = .Function.Parameters.Required }}"
            ),
        ),
        _piece(chat, f"{when}call", "$caller"),
        arguments,
    )


def _model_turn(chat: ChatFormat, when: str) -> str:
    """Writes an answer, a turn that calls, or a result."""

    def if_any(kind: str, value: str) -> str:
        piece = _piece(chat, when + kind, value)
        return piece and _block(f"if {value}", piece)

    return _block(
        'if eq .Role "tool"',
        _piece(chat, f"{when}caller", "(or $message.ToolName $caller)"),
        _piece(chat, f"{when}result", "$message.Content") or _gap_before('"result"'),
        _action("else if $message.ToolCalls"),
        if_any("thought before calls", "$message.Thinking"),
        if_any("text before calls", "$message.Content"),
        _calls(chat, when),
        _action("else"),
        if_any("thought", "$message.Thinking"),
        _piece(chat, f"{when}answer", "$message.Content") or _gap_before('"answer"'),
    )


def _what_ollama_looks_for(call_tag: str | None, reasoning_tags: tuple[str, str] | None) -> str:
    """Returns dead code with the model's tags, which Ollama looks for in the template's text."""
    parts = []
    if reasoning_tags:
        opening, closing = reasoning_tags
        parts.append("{{ if .Thinking }}" + opening + "{{ .Thinking }}" + closing + "{{ end }}")
    if call_tag:
        parts.append("{{ if .ToolCalls }}" + call_tag + " {{ end }}")
    return "{{- if false }}{{ range .Messages }}" + "".join(parts) + "{{ end }}{{ end }}"


def go_template(
    chat: ChatFormat,
    today: str | None = None,
    call_tag: str | None = None,
    reasoning_tags: tuple[str, str] | None = None,
) -> str:
    """Returns the Go template, which writes the request's date wherever a text holds `today`.

    Unless the format takes tools, it never names .Tools, so Ollama refuses a request with some.
    """
    lines = [
        *_definitions(chat),
        _text_between(chat, today),
        _what_ollama_looks_for(call_tag, reasoning_tags),
        '{{- $modes := "" }}{{ $before := "start" }}{{ $caller := "" }}',
    ]
    if chat.takes_tools:
        lines.append(_block("if $.Tools", _action(f'$modes = "{WITH_TOOLS}: "')))
    if chat.can_stop_thinking:
        switch_off = _action(f'$modes = print $modes "{WITHOUT_THINKING}: "')
        lines.append(_block("if and $.IsThinkSet (not $.Think)", switch_off))
    lines += [
        '{{- $last := 0 }}{{ $last_question := 0 }}{{ $begun := "" }}',
        _block(
            "range $index, $message := $.Messages",
            '{{- if ne .Role "system" }}{{ $last = $index }}{{ end }}',
            '{{- if eq .Role "user" }}{{ $last_question = $index }}{{ end }}',
        ),
        _outside_the_turns(chat, chat.first),
        _block(
            "range $index, $message := $.Messages",
            _block("if eq $index $last_question", _outside_the_turns(chat, chat.late)),
            '{{- if eq .Role "system" }}',
            # A system prompt between them has kept Ollama from joining the two.
            r'{{- else if and (eq .Role "user") (eq $before "question") }}',
            r'  {{- print "\n\n" .Content }}',
            '{{- else if eq .Role "user" }}',
            _piece(chat, "question", ".Content"),
            # An answer at the end is one for the model to continue.
            '{{- else if and (eq $index $last) (eq .Role "assistant") (not $message.ToolCalls) }}',
            "  {{- $begun = .Content }}",
            "{{- else if lt $index $last_question }}",
            _model_turn(chat, EARLIER),
            "{{- else }}",
            _model_turn(chat, ""),
            "{{- end }}",
        ),
        _gap_before('"end"') + _action("$begun"),
    ]
    return "\n".join(filter(None, lines))
