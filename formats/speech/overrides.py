"""Hydra's overrides: `key=value`, `+key=value`, `++key=value` and `~key`."""

import re
from typing import Any

from dprep.formats.errors import ConfigError, UsageError, excerpt, extra_needed, list_choices

with extra_needed("speech-build"):
    from omegaconf import DictConfig, OmegaConf, grammar_parser
    from omegaconf.errors import OmegaConfBaseException
    from omegaconf.grammar_visitor import GrammarVisitor

_OVERRIDE = re.compile(r"(\+{0,2}|~)([\w$-]+(?:\.[\w$-]+){0,63})(?:=\s*(.*?)\s*)?", re.DOTALL)


class _Unresolved(GrammarVisitor):
    """Hydra spells a value as OmegaConf spells a resolver's argument, but keeps its `${...}`."""

    def __init__(self) -> None:
        pass

    def visitInterpolation(self, interpolation: Any) -> Any:
        return interpolation.getText()


def apply_override(config: Any, override: str) -> str:
    """Change the config, and return the dotted key below which it no longer is as typed."""
    if override.lstrip("+~").startswith(("hydra.", "hydra/")):  # Hydra's own settings
        return "hydra"
    match = _OVERRIDE.fullmatch(override)
    if not match or (match[3] is None and match[1] != "~"):
        raise UsageError(
            f"{excerpt(override)} is not an override",
            "Write KEY=VALUE, +KEY=VALUE or ~KEY, as in data.train_ds.input_cfg.0.weight=2.",
        )
    try:
        return _apply(config, *match.groups())
    except (OmegaConfBaseException, ConfigError, ValueError, TypeError, RecursionError) as error:
        reason, _, rest = str(error).partition("\n")
        cure = rest if isinstance(error, ConfigError) else ""
        raise ConfigError(f"the override {excerpt(override, 200)}: {reason}", cure) from error


def _apply(config: Any, prefix: str, key: str, text: str | None) -> str:
    above, _, last = key.rpartition(".")
    parent = OmegaConf.select(config, above)
    is_mapping, value = isinstance(parent, DictConfig), _parse(text or "")
    is_item = OmegaConf.is_list(parent) and last.isdecimal() and int(last) < len(parent)
    keys = [str(each) for each in parent] if is_mapping else []
    if prefix in ("", "~") and not is_item and last not in keys:
        cures = [f"To add it, write +{key}=VALUE."] * (not prefix and not OmegaConf.is_list(parent))
        cures += [f"The keys there are: {list_choices(last, keys)}"] * bool(keys)
        raise ConfigError(f"the config has no {key}", " ".join(cures))
    if prefix == "~":
        if text is not None and value != (found := OmegaConf.select(config, key)):
            raise ConfigError(f"{key} is {excerpt(str(found))}", f"Write ~{key}.")
        del parent[last if is_mapping else int(last)]
        return key if is_mapping else above
    is_single = not isinstance(value, dict | list)
    if prefix == "+" and is_single and OmegaConf.select(config, key) is not None:
        raise ConfigError(f"the config already has {key}", "Leave out the +, or write ++.")
    OmegaConf.update(config, key, value, force_add=True)
    return key


def _parse(text: str) -> Any:
    try:
        return _Unresolved().visit(grammar_parser.parse(text, "singleElement", "VALUE_MODE"))
    except OmegaConfBaseException:
        if text.startswith(("[", "{", "'", '"')):
            raise
        return text  # Hydra would want quotes around a comma, a bracket or an accent
