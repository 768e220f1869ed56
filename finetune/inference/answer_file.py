"""Answers a source's records into a file, in order. A job that was stopped resumes.

The journal is a hidden file beside the output. Its first line is the job's identity, and each
further line is the checksum of one row. A checksum is on disk before its row is.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from finetune.backends.runtime import Runtime
from finetune.config.flags import Flags
from finetune.data.checks import check_marks_have_images, has_marks_taken_for_text
from finetune.data.column_roles import LostFields
from finetune.data.columns import SAMPLE_RECORDS, with_found_columns
from finetune.data.fields import ReadState
from finetune.data.items import Item, read_items
from finetune.data.problems import Causes
from finetune.data.records.generated import ORIGIN, answer_fields, origin_of, row_of, text_fields
from finetune.data.records.images import image_columns, source_of
from finetune.data.sources.mapping import RecordMapping
from finetune.data.sources.source import Source
from finetune.data.unused_fields import lost_fields
from finetune.data.values import clean_name
from finetune.errors import BadData, UserError, log
from finetune.inference.generator import Context, Generator, stop_tokens
from finetune.inference.losses import (
    Label,
    label_probabilities,
    labels_of,
    longest_branch,
    require_room,
)
from finetune.inference.new_data import new_sources
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, default_dtype, load_engine
from finetune.inference.scheduler import Completion
from finetune.io.files import atomic, make_parents, read_json_lines, try_lock
from finetune.io.image_sources import ImageSource
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from finetune.tokenizer.parsing import is_malformed, parse_answer
from finetune.weights.processor_files import processor_digest

_REMEDY = "Choose a new path, or remove it first."


@dataclass(frozen=True)
class JournaledOutput:
    file: IO[bytes]
    journal: IO[bytes]
    resumed_rows: int

    def append(self, rows: list[bytes]) -> None:
        """Returns once the rows, which have no line ends yet, are on disk."""
        for file, lines in ((self.journal, list(map(_checksum, rows))), (self.file, rows)):
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_output(path: Path, identity: dict[str, Any]) -> Iterator[JournaledOutput]:
    """Locks the output, and refuses it unless all that it holds is the start of this job's rows."""
    if path.is_dir():
        raise UserError(f"--output: {path} already exists. {_REMEDY}")
    journal_path = path.with_name(f".{path.name}.job")
    make_parents(path)
    with path.open("a+b") as file:
        if not try_lock(file.fileno()):
            raise UserError(f"--output: another command is writing {path}. Wait for it.")
        checksums = []
        if path.stat().st_size:
            _require_same_job(path, journal_path, identity)
            checksums = _keep_complete_rows(path, file, journal_path.read_bytes().splitlines()[1:])
        with atomic(journal_path) as partial:
            lines = [json.dumps(identity).encode(), *checksums]
            partial.write_bytes(b"".join(line + b"\n" for line in lines))
        with journal_path.open("ab") as journal:
            yield JournaledOutput(file, journal, len(checksums))


def _checksum(row: bytes) -> bytes:
    return hashlib.sha256(row).hexdigest()[:16].encode()


def _require_same_job(path: Path, journal_path: Path, identity: dict[str, Any]) -> None:
    recorded = read_json_lines(journal_path)
    if not recorded:
        raise UserError(f"--output: {path} already exists. {_REMEDY}")
    identity = json.loads(json.dumps(identity))  # as it was recorded, with lists for tuples
    if changed := [name for name in identity if recorded[0].get(name) != identity[name]]:
        raise UserError(
            f"--output: {path} holds answers from another job. "
            f"What differs: {', '.join(changed)}. {_REMEDY}"
        )


def _keep_complete_rows(path: Path, file: IO[bytes], checksums: list[bytes]) -> list[bytes]:
    """Drops a last row that a kill cut off, and returns the checksums of those before it."""
    count = 0
    size = 0
    file.seek(0)
    for line in file:
        is_journaled = count < len(checksums)
        is_unchanged = is_journaled and _checksum(line.removesuffix(b"\n")) == checksums[count]
        has_ended = line.endswith(b"\n")
        if is_journaled and not has_ended and (is_unchanged or not _is_json(line)):
            file.truncate(size)
            break
        if not is_unchanged:
            raise UserError(
                f"--output: {path}, line {count + 1:,} is not the row that was written there. "
                "Undo the edit, remove that line and all after it, or choose a new path."
            )
        count += 1
        size += len(line)
    return checksums[:count]


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class FileJob:
    source: str
    output: Path
    reading: Flags  # keys under `data`
    system: str | None = None


def answer_file(
    runtime: Runtime, saved: SavedModel, job: FileJob, sampling: Sampling, dtype: str | None
) -> None:
    """Writes a row for each answer that the output does not have yet. A collective."""
    rows = _OutputRows(saved, job, sampling)
    model_dtype = default_dtype(runtime, saved, dtype)
    with ExitStack() as stack:
        done, count = runtime.from_rank0(lambda: rows.open(stack, model_dtype))
        if done == count:
            log.info(f"{job.output} already has all {count:,} rows.")
            return
        if done:
            log.info(f"Resuming after row {done:,} of {count:,}.")
        prompts = rows.prompts if runtime.rank == 0 else []
        labels = rows.labels if runtime.rank == 0 else []
        longest = runtime.from_rank0(lambda: longest_branch(prompts, labels))
        engine = load_engine(runtime, saved, model_dtype, longest_microbatch=longest, for_many=True)
        generator = Generator(engine, saved, sampling)
        # A record whose rows were only begun is answered again, with the same seeds.
        answered = done // sampling.n
        for batch in generator.answer_all(prompts, answered):
            asked = prompts[answered : answered + len(batch)]
            probabilities = label_probabilities(engine, asked, labels)
            if runtime.rank == 0:
                rows.append(generator, answered, batch, probabilities)
            answered += len(batch)
            log.info(f"Answered {answered * sampling.n:,} of {count:,}")
    if cut_off := rows.finish_reasons["length"]:
        log.warning(
            f"{cut_off:,} answer(s) were cut off at --max_tokens {sampling.max_tokens}. "
            "Their finish_reason is length, and training leaves them out."
        )
    if malformed := rows.finish_reasons["malformed"]:
        log.warning(
            f"{malformed:,} answer(s) have a broken tool call, or nothing after their reasoning. "
            "Their finish_reason is malformed, and training leaves them out."
        )
    log.info(f"Wrote {job.output}")


@dataclass(frozen=True)
class _Record:
    fields: Any  # as written
    asked: Conversation | str
    added: dict[str, Any]  # what training needs beside those fields, to make the same prompt


def _with_absolute_paths(
    value: Any, images: list[ImageSource], state: ReadState, key: str = ""
) -> Any:
    """Returns a record, or its value under `key`, with absolute paths for those images."""
    if isinstance(value, dict):
        return {
            name: _with_absolute_paths(item, images, state, clean_name(name))
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_with_absolute_paths(item, images, state, key) for item in value]
    if isinstance(value, str) and (key in ("url", "path") or image_columns({key: value}, state)):
        with suppress(RecordError):
            if (source := source_of(value, state)) in images:
                return source.location or value
    return value


def _train_on_the_same_prompts(records: list[_Record]) -> bool:
    """Says whether training, with no flags, would accept the rows and find their prompts again."""
    results = text_fields("answer") | {"finish_reason": "stop"}
    rows = [row_of(record.fields, results | record.added) for record in records]
    mapping = with_found_columns(RecordMapping(), list(enumerate(rows[:SAMPLE_RECORDS])))
    for record, row in zip(records, rows, strict=True):
        state = replace(mapping.new_read_state(), folder=os.devnull)  # rows may be read anywhere
        try:
            found = mapping.read(row, state)
        except RecordError:
            return False
        if not isinstance(found, Conversation) or lost_fields(state, found):
            return False
        if origin_of(replace(found, messages=found.messages[:-1])) != origin_of(record.asked):
            return False
    return True


def _require_no_faults(faults: Causes) -> None:
    if messages := faults.messages():
        raise BadData("\n".join([*messages, "Fix these: each record gets a row."]))


class _OutputRows:
    """Reads the input records, and appends the output rows. Only rank 0 uses it."""

    def __init__(self, saved: SavedModel, job: FileJob, sampling: Sampling) -> None:
        self.saved = saved
        self.job = job
        self.sampling = sampling
        self.records: list[_Record] = []
        self.prompts: list[np.ndarray] = []
        self.finish_reasons: Counter[str] = Counter()

    def open(self, stack: ExitStack, dtype: torch.dtype) -> tuple[int, int]:
        """Returns how many rows the output has, and how many it needs."""
        self.context = Context.of_saved(self.saved)
        self.context.require_room_for(self.sampling.max_tokens)
        self._read()
        self.output = stack.enter_context(open_output(self.job.output, self._identity(dtype)))
        with self.job.output.open("rb") as resumed:
            self.finish_reasons.update(json.loads(line)["finish_reason"] for line in resumed)
        return self.output.resumed_rows, len(self.prompts) * self.sampling.n

    def _read(self) -> None:
        flags = self.job.reading
        if self.job.system:  # which takes the place of the run's
            flags = [("data.system", None), *flags]
        _, sources = new_sources(self.saved, "--input", self.job.source, flags, prompts_only=True)
        faults = Causes()
        lost = LostFields(takes_images=bool(self.saved.codec.image_processor))
        mapped_rows = 0
        notes: list[Counter[str]] = [Counter() for _ in sources]
        for source, noted in zip(sources, notes, strict=True):
            mapped = source.mapping.mapped
            originals = [row for path in source.files if mapped for row in mapped[path].originals()]
            mapped_rows += len(originals)
            for item in read_items(source, faults, lost, warns=True, notes=noted):
                fields = originals[item.record] if mapped else item.fields
                if isinstance(item.content, Conversation) and (images := item.content.images):
                    state = source.mapping.new_read_state(item.path)
                    fields = _with_absolute_paths(fields, images, state)
                try:
                    record = self._record(item, fields)
                    prompt = self.context.prompt(self.saved.codec, record.asked)
                except (RecordError, UnicodeError) as error:
                    faults.add(item.path, item.line, str(error))
                    continue
                self.records.append(record)
                self.prompts.append(np.array(prompt, np.int64))
        lost.require_none()
        _require_no_faults(faults)
        for source, noted in zip(sources, notes, strict=True):
            self._check_marks(source, noted)
        if (left_out := mapped_rows - len(self.records)) > 0:
            log.warning(
                f"data.map leaves out {left_out:,} record(s), which get no row. "
                "To read the records without it, add --data.map null."
            )
        if not self.prompts:
            names = ", ".join(source.name for source in sources)
            raise BadData(f"--input: {names} holds no records. Check the file.")
        if self._has_images:
            self.saved.require_vision()
        if not _train_on_the_same_prompts(self.records):
            for record in self.records:  # As text, it comes through any kind of table unchanged.
                record.added[ORIGIN] = json.dumps(origin_of(record.asked), ensure_ascii=False)

    def _check_marks(self, source: Source, notes: Counter[str]) -> None:
        """Refuses the marks without images that training refuses."""
        if has_marks_taken_for_text(source, notes):
            faults = Causes()
            with_images = replace(source, mapping=replace(source.mapping, has_images=True))
            for _ in read_items(with_images, faults):
                pass
            _require_no_faults(faults)
        if self.saved.codec.image_processor:
            check_marks_have_images(source, notes)

    @property
    def _has_images(self) -> bool:
        return any((prompt < 0).any() for prompt in self.prompts)

    def _record(self, item: Item, fields: Any) -> _Record:
        content = item.content
        system = self.job.system
        if isinstance(content, str):
            if system:
                raise RecordError("it is plain text, which has no place for --system")
            if isinstance(item.rejected, str):
                content = os.path.commonprefix([content, item.rejected]).rstrip(" ")
            return _Record(fields, content, {})
        messages = content.messages[:-1]
        if system and messages[0].role == "system":
            raise RecordError("it has a system prompt of its own. Leave --system out")
        if not system and messages[0].role != "system":
            system = self.saved.info.system_prompt  # as an export's template does
        if system:
            messages = [Message("system", system), *messages]
        asked = replace(content, messages=messages)
        return _Record(fields, asked, {"system": system} if system else {})

    def _identity(self, dtype: torch.dtype) -> dict[str, Any]:
        """Returns everything that decides the rows, under the names that an error shows."""
        saved = self.saved
        model = (
            saved.fingerprint,
            saved.base.architecture,
            saved.info.scaling,
            saved.info.quantize,
            sorted(stop_tokens(saved.base.files, saved.codec)),
            self.labels,
        )
        records = hashlib.sha256()
        for record, prompt in zip(self.records, self.prompts, strict=True):
            described = [record.fields, record.added, prompt.tolist()]
            records.update(json.dumps(described, default=str).encode())
        processor = None
        if self._has_images:
            processor = processor_digest(saved.base.files), saved.info.processor_kwargs
        return {
            "the model": hashlib.sha256(repr(model).encode()).hexdigest(),
            "the input": records.hexdigest(),
            "the image processor": processor,
            "--dtype": str(dtype),
            **{f"--{name}": value for name, value in asdict(self.sampling).items()},
        }

    @cached_property
    def labels(self) -> list[Label]:
        """Returns the run's classes, if it trained a classifier."""
        labels = labels_of(self.saved.run)
        require_room(self.saved.base.backbone, self.prompts, labels)
        return labels

    def append(
        self,
        generator: Generator,
        first: int,
        batch: list[list[Completion]],
        probabilities: np.ndarray,
    ) -> None:
        """Writes the rows of the records from `first` on. `probabilities` are (records, labels)."""
        lines = []
        for number, group in enumerate(batch, first):
            record = self.records[number]
            written = max(self.output.resumed_rows - number * self.sampling.n, 0)
            for completion in group[written:]:
                results = self._results(generator, number, completion)
                self.finish_reasons[results["finish_reason"]] += 1
                if self.labels:
                    shares = probabilities[number - first]
                    results["predicted_label"] = self.labels[shares.argmax()].text
                    results["confidence"] = float(shares.max())
                row = row_of(record.fields, results | record.added)
                line = json.dumps(row, ensure_ascii=False, default=str)
                lines.append(line.encode(errors="backslashreplace"))
        self.output.append(lines)

    def _results(self, generator: Generator, number: int, completion: Completion) -> dict[str, Any]:
        codec = self.saved.codec
        asked = self.records[number].asked
        prompt = self.prompts[number]
        is_chat = codec.has_chat and isinstance(asked, Conversation)
        text = generator.text(completion, continues=None if is_chat else prompt)
        reason: str | None = completion.finish_reason
        if isinstance(asked, str):
            return text_fields(text) | {"finish_reason": reason}
        answer = parse_answer(codec, prompt, text, asked.tools)
        if reason == "stop" and is_malformed(answer, asked.tools):
            reason = "malformed"
        return answer_fields(codec, asked, answer, text) | {"finish_reason": reason}
