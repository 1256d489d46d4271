"""Ids and masks are those of transformers, with generation markers or without."""

import copy
import functools
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from dprep.formats.errors import InputError, TokenizerError
from dprep.preprocess.tokenizer.chat.conversation import normalise
from dprep.preprocess.tokenizer.chat.renderer import Renderer
from dprep.preprocess.tokenizer.chat.settings import ChatSettings
from dprep.preprocess.tokenizer.engines import choose_engine
from dprep.preprocess.tokenizer.load import from_json
from dprep.preprocess.tokenizer.offsets import SpanEncoder
from tests import chat_support as chat
from tests.chat_support import assistant, call, marked, stock, user
from tests.support import prose


def renderer(template, **settings):
    tokens = tuple(chat.TOKENS.items())
    return Renderer(ChatSettings(name="t", template=template, tokens=tokens, **settings))


def rendered(template, *messages, settings={}, **more):  # noqa: B006
    return renderer(template, **settings).render(normalise({"messages": list(messages), **more}))


def trained(template, *messages, **more):
    text, spans, _ = rendered(template, *messages, **more)
    return [text[start:end] for start, end in spans]


def edited(**changes):
    return json.dumps(json.loads(chat.small_tokenizer()) | changes)


def pieces(**parts):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = [*chat.SPECIAL, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(prose(50), trainer)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    saved = json.loads(tokenizer.to_str())
    return json.dumps(saved | {"added_tokens": saved["added_tokens"][: len(chat.SPECIAL)]})


def stripping():
    added = json.loads(chat.small_tokenizer())["added_tokens"]
    return edited(added_tokens=[token | {"lstrip": True, "rstrip": True} for token in added])


def lacking_bytes():
    """As SmolLM2's does. `tokenizers` drops such a byte from the text."""
    model = json.loads(chat.small_tokenizer())["model"]
    model["vocab"]["unused"] = model["vocab"].pop("\u0104")  # the byte 4
    return edited(model=model)


TOKENIZERS = {
    "byte level": chat.small_tokenizer,
    "NFC": lambda: edited(normalizer={"type": "NFC"}),
    "tokens that swallow spaces": stripping,
    "missing bytes": lacking_bytes,
    "lower case": lambda: edited(normalizer={"type": "Lowercase"}),
    "Llama 2": lambda: pieces(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        pre_tokenizer=None,
    ),
    "Gemma": lambda: pieces(
        normalizer=normalizers.Replace(" ", "▁"),
        pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous"),
    ),
    "Metaspace": lambda: pieces(pre_tokenizer=pre_tokenizers.Metaspace("▁", "first", False)),
}


@functools.cache
def both_sides(kind):
    model = from_json(kind, saved := TOKENIZERS[kind]())
    engine = choose_engine(model, parse_special=True, fast=True)
    return SpanEncoder(model, engine), chat.transformers_tokenizer(saved)


@pytest.mark.parametrize(
    ("style", "kind"),
    [
        *((style, "byte level") for style in chat.STYLES),
        *((style, kind) for style in ("llama-2", "qwen-3") for kind in list(TOKENIZERS)[1:]),
    ],
)
def test_ids_and_masks_equal_those_of_transformers(style, kind):
    ours, theirs = both_sides(kind)
    records = list(chat.conversations(80, tools=style in chat.WITH_TOOLS))
    expected = [chat.transformers_result(theirs, record, marked(style)) for record in records]
    for template in (stock(style), marked(style)):
        render = renderer(template).render
        texts, spans, _ = zip(*(render(normalise(r)) for r in copy.deepcopy(records)), strict=True)
        encoded, mask = ours.encode(list(texts), list(spans))
        cuts = np.cumsum(encoded.lengths)[:-1]
        found = zip(np.split(encoded.ids, cuts), np.split(mask, cuts), strict=True)
        assert [(ids.tolist(), own.tolist()) for ids, own in found] == expected


@pytest.mark.parametrize("form", [stock, marked])
@pytest.mark.parametrize("key", ["loss_weight", "weight"])
def test_a_turn_of_weight_0_is_rendered_but_not_trained_on(form, key):
    messages = user("a"), assistant("b", **{key: 0}), assistant("c", **{key: "1.0"}), user("d")
    assert trained(form("chatml"), *messages, system="s") == ["c<|im_end|>"]
    assert "b<|im_end|>" in rendered(form("chatml"), *messages).text


def loop(assistants, others="{{ '<u>' + m.content + '</u>' }}", after=""):
    body = f"{{% if m.role == 'assistant' %}}{assistants}{{% else %}}{others}{{% endif %}}"
    return f"{{% for m in messages %}}{body}{{% endfor %}}{after}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (loop("<a>{{ m.content }}<end>"), ["b<end>", "d<end>"]),
        (loop("<a>{{ m.content }}", "<u>{{ m.content }}"), ["b", "d"]),
        (loop("Bot: {{ m.content }} ", "Me: {{ m.content }} ", "</s>"), ["b", "d </s>"]),
        (
            "<s>" + loop("<go><a>{{ m.content }}<end>", "<go><u>{{ m.content }}<end>", "<go><a>"),
            ["b<end>", "d<end>"],
        ),
        (loop("<a>{{ m.content }}{{ '<end>' if not loop.last }}"), ["b<end>", "d"]),
        ("<s>" + loop(" {{ m.content }}</s><s>"), [" b</s>", " d</s>"]),
        (loop("<a>{{ m.content }}{{ '<stop>' if loop.last else '<end>' }}"), ["b<end>", "d<stop>"]),
        (
            loop("<a>{{ m.content }}<end>", after="{{ '<other>' if add_generation_prompt }}"),
            ["b<end>", "d<end>"],
        ),
        (
            loop(
                "<a>{{ '<think></think>' if loop.last }}{{ m.content }}<end>",
                after="{{ '<a><think>' if add_generation_prompt }}",
            ),
            ["b<end>", "</think>d<end>"],
        ),
        (
            "{% macro turn(m) %}<a>{% generation %}{{ m.content }}<end>{% endgeneration %}"
            "{% endmacro %}" + loop("{{ turn(m) }}"),
            ["b<end>", "d<end>"],
        ),
    ],
)
def test_other_ways_to_frame_a_turn(template, expected):
    assert trained(template, user("a"), assistant("b"), user("c"), assistant("d")) == expected


CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}({{ c.function.arguments.query }}"
    "{{ '' if m is sameas messages[-1] else ', more' }})</call>{% endfor %}"
)
USING_A_TOOL = user("a"), assistant("", tool_calls=[call(query=1)]), user("c"), assistant("d")


@pytest.mark.parametrize("closing", ["<end>", ""])
def test_a_call_is_whole_though_a_last_one_is_written_otherwise(closing):
    template = loop(f"<a>{{{{ m.content }}}}{CALLS}{{{{ '{closing}' if not loop.last }}}}")
    assert trained(template, *USING_A_TOOL) == [f"<call>find(1, more)</call>{closing}", "d"]
    assert rendered(template, *USING_A_TOOL).left_out == ("no_stop_token",)


def test_a_stop_token_ends_the_turn_wherever_the_template_has_it():
    opening = loop(f"<a>{{{{ m.content }}}}{CALLS} ")
    found = trained(opening, *USING_A_TOOL, settings={"stop_tokens": ("<x>", "<u>")})
    assert found == ["<call>find(1, more)</call> <u>", "d"]
    twice = loop("<a>{{ m.content }}<end><eos>")
    assert trained(twice, user("a"), assistant("b"), settings={"stop_tokens": ("<end>",)}) == [
        "b<end>"
    ]


def test_a_template_that_needs_tools_takes_conversations_that_have_them():
    template = stock("chatml").replace("tools or []", "tools").replace("if tools", "if true")
    assert trained(template, user("a"), assistant("b"), tools=[{"name": "f"}]) == ["b<|im_end|>"]
    with pytest.raises(InputError, match="fails on this conversation"):
        rendered(template, user("a"), assistant("b"))


@pytest.mark.parametrize("form", [stock, marked])
@pytest.mark.parametrize(
    ("first", "last", "is_cut"),
    [
        ("<think>why</think>b", "d", True),
        ("<think>b</think>b", "d", True),
        ("</think> closes a thought", "d", True),
        (" b\n", "<think>why</think>d", False),
    ],
)
def test_what_a_template_cuts_from_an_answer_is_named(form, first, last, is_cut):
    found = rendered(form("qwen-3"), user("a"), assistant(first), user("why"), assistant(last))
    assert ["part of an answer" in what for what in found.left_out] == [True] * is_cut


@pytest.mark.parametrize(
    "template",
    [
        stock("qwen-3"),
        marked("qwen-3"),
        stock("qwen-3").replace("assistant\\n' }}", "assistant\\n<think>\\n' }}"),
    ],
)
def test_only_the_last_turn_and_no_empty_reasoning(template):
    both = {"last_turn_only": True, "skip_empty_reasoning": True}
    messages = user("a"), assistant("b"), user("c")
    assert "".join(trained(template, *messages, assistant("d"), settings=both)) == "d<|im_end|>"
    thoughtful = trained(template, *messages, assistant("d", reasoning="r"), settings=both)
    assert "".join(thoughtful).removeprefix("<think>\n") == "r\n</think>\n\nd<|im_end|>"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[-1].content }}",
        "{{ messages | map(attribute='content') | join(' ') }}",
        stock("chatml").replace("m in messages", "m in messages | reverse"),
        stock("chatml").replace("m.content", "m.content | upper"),
        stock("chatml") * 2,
    ],
)
def test_turns_that_cannot_be_located_are_an_error(template):
    with pytest.raises(TokenizerError, match="turns cannot be located"):
        renderer(template)


def test_a_conversation_that_is_framed_unlike_its_shape_is_refused():
    template = loop("{% if m.content != 'b' %}<a>{{ m.content }}<end>{% endif %}")
    with pytest.raises(InputError, match="turns cannot be located"):
        rendered(template, user("a"), assistant("b"), user("c"), assistant("d"))


@pytest.mark.parametrize(
    "template",
    [
        stock("gemma"),
        marked("gemma"),
        stock("chatml").replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
        stock("chatml").replace("or [] %}{{ '<", "or [] if call.function.name != 'now' %}{{ '<"),
    ],
)
def test_a_dropped_tool_call_is_refused(template):
    with pytest.raises(InputError, match=r"drops the tool call .*message 2"):
        rendered(template, user("now"), assistant("b", tool_calls=[call(), call("now")]))


def test_what_a_template_leaves_out_is_named():
    messages = user("a"), assistant("b", reasoning_content="r", loss_weight=0.5)
    result = rendered(stock("gemma"), *messages, tools=[{"name": "f"}])
    assert result.left_out == ("reasoning", "tool definitions", "weights other than 0 and 1")
    assert rendered(stock("qwen-3"), user("a"), assistant("b", thinking="r")).left_out == ()


@pytest.mark.parametrize(
    ("expression", "given", "shown"),
    [
        ("a | tojson", '{"x":1}', '{"x": 1}'),
        ("a if a is string else a | tojson", '{"x":1}', '{"x":1}'),
        ("a", '{"x":1}', '{"x":1}'),
        ("'' + a", {"x": 1}, '{"x": 1}'),
    ],
)
def test_arguments_change_form_only_where_the_template_needs_it(expression, given, shown):
    template = loop(
        "<a>{{ m.content }}{% for c in m.tool_calls %}{% set a = c.function.arguments %}"
        f"{{{{ c.function.name }}}}{{{{ {expression} }}}}{{% endfor %}}<end>"
    )
    answer = assistant(None, tool_calls=[{"function": {"name": "f", "arguments": given}}])
    assert trained(template, user("a"), answer) == [f"f{shown}<end>"]


def test_a_bare_tool_is_wrapped_only_where_the_template_needs_it():
    messages, tools = (user("a"), assistant("b")), '[{"name": "f"}]'
    assert 'tools {"name": "f"}<' in rendered(stock("chatml"), *messages, tools=tools).text
    needy = stock("chatml").replace("tool | tojson", "tool.function.name")
    assert "tools f<" in rendered(needy, *messages, tools=tools).text


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
        ("{{ messages[0].content.strip.__self__.upper() }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 'a' * 10**9 }}", "over 1,000,000"),
        ("{{ range(10**9) | list }}", "over 1,000,000"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ raise_exception('not today') }}", "not today"),
        ("\n{% if %}", "line 2 is not valid Jinja"),
    ],
)
def test_the_sandbox_refuses(code, message):
    with pytest.raises(TokenizerError, match=message):
        renderer(code + stock("chatml"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("{% for m in messages %}" * 15 + "{% endfor %}" * 15, "steps"),
        ("{% for i in range(99) %}{% for j in range(999) if 0 %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% for i in range(999) %}{% set s = 'a' * 99999 %}{% endfor %}", "steps"),
        ("{% set s = 'a' %}" + "{% set s = s ~ s %}" * 20, "long"),
        ("{% set s = [1] %}" + "{% set s = s + s %}" * 20, "long"),
        ("{% macro f(s, n) %}{{ f(s + s, n - 1) if n }}{% endmacro %}{{ f('a', 20) }}", "long"),
        ("{% for i in range(999) %}{{ 'a' * 999 }}{% endfor %}", "long"),
        (
            "{% filter first %}{% for i in range(999) %}{{ 'a' * 999 }}{% endfor %}{% endfilter %}",
            "long",
        ),
    ],
)
def test_a_template_that_runs_away_is_stopped(monkeypatch, code, message):
    monkeypatch.setattr("dprep.preprocess.tokenizer.chat.limits.MAX_STEPS", 5000)
    monkeypatch.setattr("dprep.preprocess.tokenizer.chat.limits.MAX_TEXT", 100_000)
    with pytest.raises(TokenizerError, match=f"over [0-9,]+ {message}"):
        renderer(code + stock("chatml"))
    only_once = renderer(
        "{% if messages[0].content == 'go' %}" + code + "{% endif %}" + stock("chatml")
    )
    with pytest.raises(InputError, match=f"over [0-9,]+ {message}"):
        only_once.render(normalise([user("go"), assistant("b")]))
    assert only_once.render(normalise([user("a"), assistant("b")])).spans


def test_a_template_that_only_copies_or_trims_needs_no_jinja(monkeypatch):
    messages = [user(" a "), assistant("b\n<|eot_id|> ")]
    (made := renderer(stock("llama-3"))).render(normalise(messages))
    monkeypatch.delattr("dprep.preprocess.tokenizer.chat.sandbox.Template.render")
    text, [(start, end)], _ = made.render(normalise(messages))
    assert text[start:end] == "b\n<|eot_id|><|eot_id|>"


@pytest.mark.parametrize(
    "code",
    [
        *("{{ c == 'key' }}", "{{ 'k' in c }}", "{{ c in ['key'] }}", "{{ 'key' in [c] }}"),
        *("{{ c.startswith('k') }}", "{{ c['startswith']('k') }}", "{{ c[0] }}", "{{ c[1:2] }}"),
        *("{{ c | length }}", "{{ ('' ~ c) | length }}", "{{ c is lower }}", "{{ c is eq 'key' }}"),
        *("{{ [c].count('key') }}", "{{ [c]['count']('key') }}", "{{ {'key': 1}[c] }}"),
        *("{{ {'key': 1}.get(c) }}", "{{ 'key' in {c: 1} }}", "{{ '%.1s' % c }}"),
        *("{{ messages | selectattr('content', 'eq', 'key') | list | length }}", "{{ [c][0][0] }}"),
        *("{{ messages[0] == {'role': 'system', 'content': 'key'} }}", "{{ 'ab'.join(c)[1:4] }}"),
        "{% for x in c %}.{% endfor %}",
        "{% filter replace('key', 'lock') %}{{ c }}{% endfilter %}",
        "{% autoescape true %}{{ c }}{% endautoescape %}",
        "{{ '' | safe + c }}",
        "{% set n | length %}{{ c }}{% endset %}{{ n }}",
        "{% macro f() %}{{ c }}{% endmacro %}{{ f() | length }}",
        "{% set s = namespace() %}{% set s.c = c %}{{ s.c | length }}",
        "{% for x in [c, 'key'] %}{{ loop.changed(x) }}{% endfor %}",
        "{{ 'key' in messages[0].values() }}",
        "{{ 'role' in messages[0] == {'role': 'system', 'content': 'key'} }}",
        "{% for x in [c, 1] %}{{ [loop] | selectattr('previtem', 'eq', 'key') | list | length }}"
        "{% endfor %}",
        "{{ 'x' if messages[3].content | trim }}",
    ],
)
def test_a_template_that_looks_into_a_text_is_really_run(code):
    template = "{% if messages[0].role == 'system' %}{% set c = messages[0].content %}"
    template += (
        code
        + "{% endif %}"
        + stock("chatml").replace("in messages", "in messages if m.role != 'system'")
    )
    theirs = both_sides("byte level")[1]
    for system, last in ("key", "c"), ("<", " "), ("<", "c"):
        messages = [{"role": "system", "content": system}, user("a"), assistant("b"), user(last)]
        expected = theirs.apply_chat_template(messages, chat_template=template, tokenize=False)
        assert rendered(template, *messages).text == expected
