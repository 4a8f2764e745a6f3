"""Chat templates give the source's ids in stock's own Jinja, and cannot leave the sandbox."""

import json
import shutil

import pytest

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.llm import probes
from mnnconv.llm.folder import Folder
from mnnconv.llm.source import open_source
from mnnconv.llm.template import ChatTemplate
from mnnconv.llm.text_files import text_files
from mnnconv.llm.verification.engines import OwnEngine, StockEngine
from tests.support import stock
from tests.support.llm import CHAT_ML, tokenizer, write_source

TEMPLATES = {
    "a first token in every turn, and a remainder": """
        {%- if messages[0]['role'] == 'system' %}{% set turns = messages[1:] %}
        {%- else %}{% set turns = messages %}{% endif %}
        {%- for turn in turns %}
            {%- if (turn['role'] == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('out of turn') }}{% endif %}
            {%- if loop.index is odd %}{{ bos_token + '[Q] ' + (turn['content'] + ' ').strip() + ' [/Q]' }}
            {%- else %}{{ ' ' + turn.content | trim + eos_token }}{% endif %}
        {%- endfor %}""",
    "filters and Python's constants": """{{ bos_token }}
        {% set asked = messages | selectattr('role', 'equalto', 'user') | list %}
        {% set title = missing or 'Chat' %}
        {{ title }} {{ asked | length }} {{ messages | map(attribute='role') | join('/') }}
        {{ (asked | last).content }}
        {% if tools is not none or mode | default(None) is not none or not True %}never{% endif %}
        {% for message in messages if message['name'] is not defined %}
            {{ message.get('name', message.role.upper()) }}
            {{ loop.revindex }}{{ ',' if not loop.last }} \u00e9{{ '\\u00e9' }}
        {% endfor %}
""",
    "macros, blocks and namespaces": """{{- bos_token -}}
        {%- macro wrap(text, tag='said') %}<{{ tag }}>{{ text }}{% endmacro -%}
        {%- set state = namespace(last=-1) -%}
        {%- for message in messages[::-1] %}
            {%- if state.last < 0 %}{% set state.last = loop.length - 1 %}{% endif %}{% endfor -%}
        {%- for message in messages -%}
            {%- set body %}{{ message.content.split('</think>')[-1].lstrip('\\n') }}!{% endset -%}
            {#- a comment -#}
            {%- generation %}{{ wrap(body) ~ state.last }}{% endgeneration -%}
        {%- endfor -%}
        {%- if tools %}{{ (tools | tojson)[:-1] }}{{ 2 ** 3 }}{% endif -%}""",
    "no first token": CHAT_ML,
}


@pytest.mark.parametrize("kind", ["llama2", "mistral"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_has_the_ids_that_transformers_gives(name, kind, exported, tmp_path):
    from transformers import PreTrainedTokenizerFast

    path = write_source(tmp_path / "source", words=tokenizer(kind), template=TEMPLATES[name])
    oracle, files = PreTrainedTokenizerFast.from_pretrained(path), text_files(open_source(path))
    copy = shutil.copytree(exported[1], tmp_path / "copy")
    (copy / "tokenizer.mtok").write_bytes(files.tokenizer)
    config = json.loads((copy / "llm_config.json").read_text())
    (copy / "llm_config.json").write_text(json.dumps(config | {"jinja": {"chat_template": files.template.text}}))
    engines, chats = (OwnEngine(Folder(copy)), StockEngine(Folder(copy), stock())), probes.renderings(files.template)
    assert len(chats) == 4
    for messages, text in chats:
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        for engine in engines:
            assert engine.render(messages) == text, engine.name
            assert engine.encode(text) == expected, engine.name


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ messages[0].content[:3] }}", "slice of a string"),
        ("{{ messages[0].content | center(40) }}", "filter center"),
        ("{{ '-' * 3 }}", "operator *"),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "Break"),
    ],
)
def test_what_stock_would_render_wrongly_is_refused_by_name(template, named, tmp_path):
    with pytest.raises(UnsupportedError) as refusal:
        text_files(open_source(write_source(tmp_path, template=template)))
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'config.json' %}", "{% if %}"],
)
def test_a_template_cannot_reach_python_or_files(template):
    with pytest.raises(InvalidModelError, match="chat template"):
        ChatTemplate(template).render([])


def test_the_template_may_be_a_file_or_one_of_several(tmp_path):
    several = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    source = write_source(tmp_path, template=several)
    assert open_source(source).template.text == "plain"
    (source / "chat_template.jinja").write_text("from the file")
    assert open_source(source).template.text == "from the file"


def test_the_token_that_ends_a_turn_stops_generation(tmp_path):
    source = write_source(tmp_path, eos_token_id=2)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": {"content": "</s>"}}))
    assert open_source(source).stop_ids == (2, 4)
