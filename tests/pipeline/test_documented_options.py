"""The docs list the options that there are, and no others."""

import importlib
import re
from pathlib import Path

import pytest

from mnnconv.cli.commands import COMMANDS
from mnnconv.cli.commands.llm import SUBCOMMANDS
from mnnconv.pipeline.manifest import Entry
from mnnconv.pipeline.options.quantization import QuantizationOptions
from mnnconv.pipeline.options.tasks import BenchOptions, ConvertOptions, QuantizeOptions, VerifyOptions

DOCS = Path(__file__).parents[2] / "docs"


def listed(page, heading):
    """The names in the first column of a section's table of keys or keywords."""
    section = re.search(rf"^#+ {heading}\n(.*?)^#+ ", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)[1]
    table = re.search(r"^\| Key(?:word)? \|.*?\n\n", section, re.DOTALL | re.MULTILINE)[0]
    return {name for row in table.strip().splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def test_the_keys_of_a_manifest():
    assert listed("keys.md", "Keys") == Entry.declared.keys()
    assert listed("keys.md", "The quantize table") == QuantizationOptions.declared.keys()


@pytest.mark.parametrize(
    ("function", "group"), [("convert", ConvertOptions), ("verify", VerifyOptions), ("bench", BenchOptions)]
)
def test_the_keywords_of_a_function(function, group):
    assert group.keywords.keys() - Entry.declared.keys() <= listed("python.md", function) <= group.keywords.keys()


def test_quantize_model_has_no_keyword_of_its_own():
    assert QuantizeOptions.keywords.keys() <= ConvertOptions.keywords.keys() | QuantizationOptions.keywords.keys()


def test_a_key_is_its_flag_in_snake_case():
    for key, option in (Entry.declared | QuantizationOptions.declared).items():
        spellings = {re.sub("^--no-|-", "", flag).lower() for flag in (*option.flags, *option.aliases)}
        assert key.replace("_", "") in spellings or not option.flags


@pytest.mark.parametrize("name", [*COMMANDS, *(f"llm.{name}" for name in SUBCOMMANDS)])
def test_every_flag_is_in_the_docs(name):
    mentioned = {flag for page in DOCS.glob("*.md") for flag in re.findall(r"(?<![\w-])--?\w[\w-]*", page.read_text())}
    command = importlib.import_module(f"mnnconv.cli.commands.{name}").command
    flags = [parameter.opts for parameter in command.params if parameter.opts[0].startswith("-")]
    assert [spellings for spellings in flags if mentioned.isdisjoint(spellings)] == []


def test_the_keys_and_keywords_of_release_0_1_remain():
    keys = """source name output output_dir framework prototxt input_name output_name input_shape batch
        keep_input_format optimize_level optimize_prefer save_external_data biz_code auth_code fp16 weight_quant_bits
        weight_quant_asymmetric weight_quant_block hqq compression_params_file quantize verify reference testdir
        threshold input range seed stock max_rel_l2 max_mse max_size max_latency threads"""
    convert = "framework prototxt inputs outputs shapes batch optimize_level biz_code external_weights"
    quantize = "data validation samples method skip min_agreement min_sqnr mean scale format size crop"
    assert set(keys.split()) <= Entry.declared.keys()
    assert set(convert.split()) <= ConvertOptions.keywords.keys()
    assert set(quantize.split()) <= QuantizationOptions.declared.keys() & QuantizeOptions.keywords.keys()
