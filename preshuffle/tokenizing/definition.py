"""Turns a tokenizer's files into one clean tokenizer.json and the roles of its special tokens."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from preshuffle.errors import UsageError
from preshuffle.tokenizing import sources
from preshuffle.tokenizing.sources import TokenizerFiles

_ROLES = ("eos", "bos", "pad", "mask")
# Older repositories leave these to the defaults of a transformers class.
_CUSTOMARY = {"pad": ("[PAD]", "<pad>"), "mask": ("[MASK]", "<mask>")}


@dataclasses.dataclass(frozen=True)
class Definition:
    """A tokenizer that neither pads, truncates nor drops merges at random."""

    tokenizer: Tokenizer
    data: bytes
    roles: dict[str, int | None]
    """The id of the "eos", "bos", "pad" and "mask" token."""
    special_ids: tuple[int, ...]

    def highest_id(self) -> int:
        return int(max(self.tokenizer.get_vocab(with_added_tokens=True).values()))

    def token(self, token_id: int) -> str:
        return str(self.tokenizer.id_to_token(token_id))

    def token_id(self, token: str) -> int | None:
        found: int | None = self.tokenizer.token_to_id(token)
        return found

    def wrapping(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the ids that the post-processor puts before and after a text."""
        sample = self.tokenizer.encode("a", add_special_tokens=True)
        inside = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        if not inside:
            return (), tuple(sample.ids)
        return tuple(sample.ids[: inside[0]]), tuple(sample.ids[inside[-1] + 1 :])


def define(source: TokenizerFiles) -> Definition:
    """Reads `source`. transformers, which takes seconds to import, is used only if it must be."""
    names = _named_roles(source)
    if sources.TOKENIZER in source.files:
        tokenizer = _parse(source)
    else:
        tokenizer, names = _convert(source)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if getattr(tokenizer.model, "dropout", None) is not None:
        tokenizer.model.dropout = None
    if not tokenizer.get_vocab_size():
        raise UsageError(f"tokenizer {source.name} has no tokens; check --tokenizer")
    _add_configured_tokens(tokenizer, source, names)
    added = tokenizer.get_added_tokens_decoder()
    special = {token.content: i for i, token in added.items() if token.special}
    roles = {role: _role_id(role, names, special, source) for role in _ROLES}
    data = tokenizer.to_str().encode()
    return Definition(tokenizer, data, roles, tuple(sorted(special.values())))


def _parse(source: TokenizerFiles) -> Tokenizer:
    try:
        return Tokenizer.from_buffer(source.files[sources.TOKENIZER])
    except BaseException as error:  # A panic in Rust is not an Exception.
        if isinstance(error, KeyboardInterrupt):
            raise
        raise UsageError(
            f"{source.name} is not a valid tokenizer.json ({sources.one_line(error)}); "
            "check --tokenizer"
        ) from error


def _convert(source: TokenizerFiles) -> tuple[Tokenizer, dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder, sources.quiet():
        for file, data in source.files.items():
            Path(folder, file).write_bytes(data)
        try:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
            tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        except Exception as error:
            raise UsageError(
                f"{source.name} has no tokenizer.json and transformers cannot make one "
                f"({sources.one_line(error)}); set --tokenizer to a tokenizer.json"
            ) from error
    names = {role: getattr(loaded, f"{role}_token") for role in _ROLES}
    return tokenizer, {role: str(name) for role, name in names.items() if name}


def _config(source: TokenizerFiles, file: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(source.files.get(file, b"{}"), type=dict[str, Any])
    except msgspec.DecodeError as error:
        if file == sources.MODEL_CONFIG:  # Any program's config.json may lie beside a tokenizer.
            return {}
        raise UsageError(f"{file} of {source.name}: {error}; repair or remove it") from error


def _named_roles(source: TokenizerFiles) -> dict[str, str]:
    """Returns the text of each role's token, with the precedence that transformers gives."""
    config = _config(source, sources.TOKENIZER_CONFIG)
    legacy = _config(source, sources.SPECIAL_TOKENS_MAP)
    merged = legacy | config if "added_tokens_decoder" in config else config | legacy
    names = {}
    for role in _ROLES:
        token = merged.get(f"{role}_token")
        name = token.get("content") if isinstance(token, dict) else token
        if name and isinstance(name, str):
            names[role] = name
    return names


def _add_configured_tokens(
    tokenizer: Tokenizer, source: TokenizerFiles, names: dict[str, str]
) -> None:
    """Adds the tokens that only tokenizer_config.json lists, as transformers does on loading."""
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    listed = _config(source, sources.TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
    try:
        for _, fields in sorted(listed.items(), key=lambda item: int(item[0])):
            if fields["content"] not in present:
                present[fields["content"]] = token = AddedToken(**fields)
                tokenizer.add_tokens([token])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{sources.TOKENIZER_CONFIG} of {source.name}: bad added_tokens_decoder; "
            "repair or remove it"
        ) from error
    for name in names.values():
        if name not in present or not present[name].special:
            tokenizer.add_special_tokens([present.get(name, name)])


def _role_id(
    role: str, names: dict[str, str], special: dict[str, int], source: TokenizerFiles
) -> int | None:
    if role in names:
        return special.get(names[role])
    configured = _config(source, sources.MODEL_CONFIG).get(f"{role}_token_id")
    if isinstance(configured, int) and configured in special.values():
        return configured
    return next((special[name] for name in _CUSTOMARY.get(role, ()) if name in special), None)
