"""A chat template and how to apply it, as plain data that travels with a task."""

from msgspec import Struct

RESERVED_ARGUMENTS = frozenset(
    ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
)
EMPTY_ANSWER, NO_PROMPT = "empty_answers", "no_prompt"
NO_STOP_TOKEN, NO_TEMPLATE = "no_stop_token", "no_template"
CAUTIONS = {
    EMPTY_ANSWER: "an answer is empty in {}, which teaches a model to say nothing",
    NO_PROMPT: "the user says nothing in {}. If a key holds the prompt, pass --prompt-key",
    NO_STOP_TOKEN: "a turn ends with no stop token in {}, so it cannot teach a model to stop. "
    "Where the next turn's tag is the stop token, name it with --stop-token; a last turn has none",
    NO_TEMPLATE: "the chat template was not applied in {}, as in TRL, since all three parts of "
    "the pair are plain strings. To apply it, pass --prompt-key prompt",
}
"""What is counted beside the things that are left out, and the warning for each."""


class PlainText(Struct, frozen=True):
    """The ids around a prompt and an answer that go through no template."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    eos_token: str = ""
    """Ends the answer's text. An EOS that has no text is in `after`."""
    eos: tuple[int, ...] = ()
    """Its id, for the report."""


class ChatSettings(Struct, frozen=True, kw_only=True):
    name: str
    template: str
    """Empty if there is none."""
    tool_template: str | None = None
    """For conversations with tools, if the tokenizer has a template of its own for those."""
    tokens: tuple[tuple[str, str], ...] = ()
    """Such as `eos_token`, and its text."""
    date: str | None = None
    """The day that `strftime_now` gives, if the template calls it."""
    arguments: str = "{}"
    """Further variables of the template, as JSON."""
    stop_tokens: tuple[str, ...] = ()
    key: str | None = None
    """Where a record's answer or messages are, if not in a usual place."""
    prompt_key: str | None = None
    pairs: bool = False
    last_turn_only: bool = False
    skip_empty_reasoning: bool = False
    plain: PlainText | None = None
    """Set if records of two strings go through no template."""
