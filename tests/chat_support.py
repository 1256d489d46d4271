"""Chat templates in the styles of well-known ones, and transformers as the judge of them.

Each has « and » around what the assistant writes. `marked` turns those into generation blocks,
from which transformers makes its mask, and `stock` removes them.
"""

import functools
import json
import random

from dprep.preprocess import inspect_document
from tests.support import GPT2, WORDS, write

_CALLS = (
    "{% for call in m.tool_calls or [] %}"
    """{{ '<call>{"name": "' + call.function.name + '", "arguments": ' }}"""
    "{{ call.function.arguments | tojson }}{{ '}</call>' }}{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"

STYLES = {
    "chatml": (
        "{% if tools %}<|im_start|>tools " + _TOOLS + "<|im_end|>{% endif %}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}«{{ m.content }}" + _CALLS + "<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}" + _PROMPT
    ),
    # No generation prompt, and the system message inside the first of the user's.
    "llama-2": (
        "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{% set lead = '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if loop.first and system %}"
        "{{ bos_token + '[INST] ' + (lead ~ m.content).strip() + ' [/INST]' }}"
        "{% else %}«{{ ' ' + m.content.strip() + ' ' + eos_token }}»{% endif %}{% endfor %}"
    ),
    # A call replaces the content, and results are quoted.
    "llama-3": (
        "{{ bos_token }}" + _TOOLS + "{% for m in messages %}"
        "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' }}"
        "{% if m.tool_calls %}«" + _CALLS + "<|eom_id|>»"
        "{% elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot_id|>»"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot_id|>"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}"
        "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
    ),
    # The tools and the system message move to the user's last message.
    "mistral": (
        "{% set last = messages | selectattr('role', 'equalto', 'user') | list | last %}"
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
        "{% if m is sameas last and tools %}[TOOLS]" + _TOOLS + "[/TOOLS]{% endif %}[INST]"
        "{% if m is sameas last and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\\n\\n' }}{% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
        "{% elif m.role == 'assistant' %}«{{ m.content }}" + _CALLS + "{{ eos_token }}»"
        "{% endif %}{% endfor %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for i in range(messages | length) %}{% set m = messages[i] %}"
        "{% if m.role == 'assistant' %}{{ '<start_of_turn>model\\n' }}"
        "«{{ m['content'] | trim }}<end_of_turn>»{% else %}"
        "{{ '<start_of_turn>user\\n' + m['content'] | trim }}<end_of_turn>{% endif %}"
        "{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
    ),
    # Reasoning is kept only after the user's last message, so a prefix renders otherwise.
    "qwen-3": (
        "{% set state = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set state.asked = loop.index0 %}{% endif %}{% endfor %}" + _TOOLS + ""
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
        "{% set thought = m.get('reasoning_content')"
        " or parts[:-1] | join | replace('<think>', '') %}"
        "«{% if loop.index0 > state.asked and (thought or loop.last) %}"
        "{{ '<think>\\n' + thought.strip() + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ parts[-1].lstrip('\\n') }}" + _CALLS + "<|im_end|>»"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}" + _PROMPT
    ),
    # The assistant's header ends the user's turn, and EOS follows a finished conversation.
    "phi-3": (
        "{% for m in messages %}{% if m.role == 'assistant' %}«{{ m.content }}<|end|>»{{ '\\n' }}"
        "{% else %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}"
        "{% if m.role == 'user' %}{{ '<|assistant|>\\n' }}{% endif %}{% endif %}{% endfor %}"
        "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    ),
    "always prompting": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
        "«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' }}"
    ),
    "plain words": (
        "{% for m in messages %}{{ '### ' + m.role | title + ':\\n' }}"
        "{% if m.role == 'assistant' %}"
        "«{{ m.content }}{{ eos_token }}»{% else %}{{ m.content }}{% endif %}{{ '\\n\\n' }}"
        "{% endfor %}"
    ),
}
WITH_TOOLS = "chatml", "llama-3", "mistral", "qwen-3"
SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_TRAPS = [
    *("<|im_end|>", "<|im_start|>assistant\n", "</s>", " [/INST]", "<|eot_id|>", "<end_of_turn>"),
    *("### Assistant:\n", "<|assistant|>\n", "Zq000001z", "\n\n", " ", "e\u0301", "\x04", "▁"),
]


def marked(style):
    return STYLES[style].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def stock(style):
    return STYLES[style].replace("«", "").replace("»", "")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name="find", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def conversations(count, *, tools, seed=0):
    """Their texts repeat one another, and quote the templates' own tokens."""
    rng = random.Random(seed)

    def text():
        words = rng.choices([*WORDS, *WORDS, *_TRAPS], k=rng.choice([0, 1, 1, 3, 9]))
        return rng.choice(["", " "]).join(words)

    def answer():
        thought = rng.choice([{}, {}, {"reasoning_content": text()}])
        return assistant(rng.choice(["", "", f"<think>{text()}</think>\n"]) + text(), **thought)

    for _ in range(count):
        messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
        for _ in range(rng.randint(1, 3)):
            messages.append(user(text()))
            if tools and rng.random() < 0.4:
                calls = [call(q=text(), n=[1, None]), call("now")][: rng.randint(1, 2)]
                messages.append(answer() | {"tool_calls": calls})
                messages += [{"role": "tool", "content": text()} for _ in calls]
            messages.append(answer())
        record = {"messages": messages + [user(text())] * (rng.random() < 0.2)}
        if tools and rng.random() < 0.5:
            record["tools"] = [{"type": "function", "function": {"name": "find", "about": text()}}]
        yield record


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@functools.cache
def small_tokenizer():
    """GPT-2's first merges, with the templates' special tokens, as a tokenizer.json."""
    from tokenizers import Tokenizer

    saved = json.loads(Tokenizer.from_pretrained(GPT2).to_str())
    model = saved["model"]
    model["vocab"] = {token: n for token, n in model["vocab"].items() if n < 1256}
    model["merges"] = model["merges"][:1000]
    tokenizer = Tokenizer.from_str(json.dumps(saved | {"added_tokens": []}))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer.to_str()


def saved_tokenizer(folder, **config):
    write(folder / "tokenizer_config.json", json.dumps(TOKENS | config))
    return write(folder / "tokenizer.json", small_tokenizer())


def documents(report):
    return [inspect_document(report.path, number) for number in range(report.documents)]


def texts(report):
    return [document.text for document in documents(report)]


def trained_texts(report):
    return [[d.text[start:end] for start, end in d.trained_spans] for d in documents(report)]


def transformers_tokenizer(saved):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(saved), **TOKENS)


def transformers_result(tokenizer, record, template):
    """The ids and the mask."""
    result = tokenizer.apply_chat_template(
        record["messages"],
        tools=record.get("tools"),
        chat_template=template,
        return_assistant_tokens_mask=True,
    )
    return result["input_ids"], result["assistant_masks"]


def trl_rows(trainer, tokenizer_file, records):
    """What the preprocessing of TRL's SFTTrainer or DPOTrainer makes of them."""
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_file.parent)
    config = getattr(trl, f"{trainer}Config")(max_length=None, use_cpu=True, report_to=[])
    made = getattr(trl, f"{trainer}Trainer")(
        tiny_llama(len(tokenizer)),
        args=config,
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
        **({"ref_model": tiny_llama(len(tokenizer))} if trainer == "DPO" else {}),
    )
    return list(made.train_dataset)


def tiny_llama(vocab_size):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, num_hidden_layers=1, **sizes))
