"""The jobs on language models. An export is one straight line too: read, round, write once, check, publish."""

from __future__ import annotations

from pathlib import Path

from mnnconv.errors import CheckError, UsageError
from mnnconv.files import read_text
from mnnconv.llm import folder as names
from mnnconv.llm.export import write_folder
from mnnconv.llm.folder import Folder
from mnnconv.llm.preparation import in_float16, prepared
from mnnconv.llm.quantization import quantize
from mnnconv.llm.source import Source, open_source
from mnnconv.llm.verification import check
from mnnconv.llm.writer import Parts
from mnnconv.pipeline.options.llm import LlmCheckOptions, LlmExportOptions, LlmVerifyOptions
from mnnconv.pipeline.outputs import NO_FILES, FileUse, protect_folder
from mnnconv.progress import reporter
from mnnconv.runtime.cpu import usable_cores
from mnnconv.staging import staged_folder
from mnnconv.stock.client import Stock

_TOKENS_OF_A_TEXT = 4096


def export(options: LlmExportOptions, files: FileUse = NO_FILES) -> check.Report:
    """Raises `CheckError`, with the report, if the folder fails a check. Then nothing is written."""
    if options.bits == 16 and (needless := options.changed("block", "data")):
        raise UsageError(f"{needless[0]} does not apply to weights of 16 bits")
    protect_folder(options.output, names.FILES, names.MODEL_CONFIG, files + FileUse(tuple(options.files_read())))
    settings, text = _check_settings(options), _text(options.data)
    if settings.stock:
        with Stock(settings.stock) as stock:
            stock.build()  # a wrong setting fails now, and not after the work
    source = open_source(options.source, options.lora)
    with staged_folder(options.output, names.FILES) as draft:
        write_folder(draft, source, _parts(source, options, text, settings.threads))
        report = check.verify(Folder(draft), source, settings)
        if report.failures:
            raise CheckError(
                "\n  ".join(["the export failed its check, so nothing was written:", *report.failures]), report
            )
    return report


def verify(options: LlmVerifyOptions) -> check.Report:
    settings = _check_settings(options)
    return check.verify(Folder(options.folder), open_source(options.against, options.lora), settings)


def _parts(source: Source, options: LlmExportOptions, text: str | None, threads: int) -> Parts:
    """A generator, so that no work is done for a folder whose tokenizer is refused."""
    model, progress = prepared(source, options.bits, threads), reporter()
    if options.bits == 16:
        yield from model.converted(in_float16, lambda done, total: progress("writing", done, total))
    else:
        yield from quantize(
            source, model, bits=options.bits, block=options.block, text=text, threads=threads, progress=progress
        )


def _text(path: Path | None) -> str | None:
    if path is None:
        return None
    if not (text := read_text(path)).strip():
        raise UsageError(f"{path} holds no text")
    return text


def _check_settings(options: LlmCheckOptions) -> check.CheckSettings:
    threads = options.threads or usable_cores()
    tokens = options.tokens or (_TOKENS_OF_A_TEXT if options.text else check.LENGTH)
    return check.CheckSettings(_text(options.text), tokens, options.max_kl, options.engine_settings(threads), threads)
