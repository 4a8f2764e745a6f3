"""Filling a folder for stock's engine."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mnnconv.files import writing
from mnnconv.llm.folder import CONFIG, MODEL, MODEL_CONFIG, TOKENIZER
from mnnconv.llm.source import Source
from mnnconv.llm.text_files import text_files
from mnnconv.llm.writer import Parts, write_model

_ENGINE = {
    "llm_model": MODEL,
    "llm_weight": f"{MODEL}.weight",
    "tokenizer_file": TOKENIZER,
    "backend_type": "cpu",
    "thread_num": 4,
    "precision": "low",
    "memory": "low",
    # Inputs of packed weights are rounded to int8 for each block, and not for each token, where one outlier spoils all.
    "dynamic_option": 2,
}
#: What transformers takes for a setting that `generation_config.json` leaves out.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_SAMPLERS = {"repetition_penalty": "penalty", "top_k": "topK", "top_p": "topP", "min_p": "min_p"}


def write_folder(folder: Path, source: Source, parts: Parts) -> None:
    """The tokenizer and the template come first, so that they are refused before the long work on `parts`."""
    text = text_files(source)
    model_config = write_model(folder, source.model.architecture, parts)
    if text.template:
        model_config["jinja"] = {"chat_template": text.template.text, "eos": source.special_tokens.get("eos_token", "")}
    contents = {
        TOKENIZER: text.tokenizer,
        MODEL_CONFIG: _json(model_config),
        CONFIG: _json(_ENGINE | _sampler(source.sampling)),
    }
    for name, content in contents.items():
        with writing(folder / name) as file:
            file.write(content)


def _json(content: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2, ensure_ascii=False)}\n".encode()


def _sampler(sampling: Mapping[str, Any]) -> dict[str, Any]:
    samples = sampling["do_sample"] and sampling.get("temperature") != 0
    wanted = ["temperature", *_SAMPLERS] if samples else ["repetition_penalty"]
    settings = {key: value for key in wanted if (value := sampling.get(key, _SAMPLING.get(key)))}
    if not samples and settings.get("repetition_penalty", 1) == 1:
        return {"sampler_type": "greedy"}
    samplers = [name for key, name in _SAMPLERS.items() if key in settings]
    return {"sampler_type": "mixed", "mixed_samplers": [*samplers, "temperature" if samples else "greedy"], **settings}
