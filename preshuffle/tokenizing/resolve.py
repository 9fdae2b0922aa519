"""Settles, once and in the launcher, which tokenizer a build uses and which engine runs it.

The answer is cached between launches. A lost or damaged entry only costs time.
"""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from preshuffle import storage
from preshuffle.errors import UsageError
from preshuffle.formats.hashing import checksum, sealed, unsealed
from preshuffle.formats.manifest import SENTENCEPIECE_FILE, EngineName, TokenizerSpec, versions
from preshuffle.formats.metadata import to_json
from preshuffle.messages import as_line
from preshuffle.tokenizing import kinds, sources
from preshuffle.tokenizing.settings import TokenizerSettings
from preshuffle.tokenizing.sources import TokenizerFiles

if TYPE_CHECKING:
    from preshuffle.tokenizing.definition import Definition
    from preshuffle.tokenizing.sentencepiece_model import SentencePieceModel

_ENDS_OF_TURN = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|EOT|>", "<|end|>"}
_ENDS_OF_TURN |= {"<|return|>", "<end_of_turn>", "<|end_of_turn|>", "<|END_OF_TURN_TOKEN|>"}
# The likeliest first: many vocabularies also hold </s> as an ordinary token.
_ENDS_OF_TEXT = (
    "<|end_of_text|>",
    "<|endoftext|>",
    "<｜end▁of▁sentence｜>",
    "<eos>",
    "<EOS_TOKEN>",
    "</s>",
)


def resolve_tokenizer(
    settings: TokenizerSettings, engine: str = "auto", *, own_special_tokens: bool = False
) -> tuple[TokenizerSpec, bytes]:
    """Returns the tokenizer's record and the file that workers load.

    With `own_special_tokens`, documents are wrapped as the tokenizer's post-processor would
    ([CLS] and [SEP]) unless --bos or --eos says otherwise, and it need not have an EOS.
    """
    source = sources.fetch(settings.tokenizer, settings.tokenizer_revision)
    choices = settings.special_tokens, settings.eos, settings.bos, engine, own_special_tokens
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = os.path.join(home, "preshuffle", "tokenizers", _cache_key(source, *choices))
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if entry := unsealed(storage.read(path)):
            return msgspec.msgpack.decode(entry, type=tuple[TokenizerSpec, bytes])
    resolved = _resolve(source, settings, engine, own_special_tokens)
    with contextlib.suppress(OSError):
        storage.remove_abandoned(os.path.dirname(path))
        storage.write(path, *sealed(msgspec.msgpack.encode(resolved)))
    return resolved


def eos_warnings(settings: TokenizerSettings, spec: TokenizerSpec, data: bytes) -> list[str]:
    """An instruction-tuned model's files name its end of turn, which parted no documents."""
    texts = dict(spec.token_texts)
    eos = texts[spec.suffix[-1]] if spec.suffix and settings.eos is None else None
    if eos not in _ENDS_OF_TURN:
        return []
    likely = next((token for token in _ENDS_OF_TEXT if token.encode() in data), None)
    remedy = f"set --eos '{likely}', the likely" if likely else "set --eos to the"
    return [
        f"the EOS of {spec.name} is {eos}, which ends a turn in a chat; for pre-training, "
        f"{remedy} end-of-text token"
    ]


def _resolve(
    source: sources.TokenizerFiles,
    settings: TokenizerSettings,
    engine: str,
    own_special_tokens: bool,
) -> tuple[TokenizerSpec, bytes]:
    # Imported here so that a launch that finds its answer in the cache loads no engine.
    from preshuffle.tokenizing.definition import define
    from preshuffle.tokenizing.probe import choose_engine
    from preshuffle.tokenizing.sentencepiece_folder import configured_model
    from preshuffle.tokenizing.sentencepiece_model import SentencePieceModel

    parse_special = settings.special_tokens == "parse"
    definition: Definition | SentencePieceModel
    if source.kind == SENTENCEPIECE_FILE:
        definition = configured_model(source)
        if parse_special:
            raise UsageError(
                f"SentencePiece never reads a control token from text, so {source.name} cannot "
                "take --special-tokens parse; drop it, or set --tokenizer to a tokenizer.json"
            )
    else:
        definition = define(source)
    eos_id = definition.roles["eos"]
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = () if eos_id is None else (eos_id,)
    if own_special_tokens:
        prefix, suffix = definition.wrapping()
    elif eos_id is None and settings.eos is None:
        raise UsageError(
            f"tokenizer {source.name} has no EOS token; set --eos to the token that ends "
            f"a document{_examples(definition)} or to none"
        )
    if settings.bos is not None:
        prefix = _ids("--bos", settings.bos, definition, source.name)
    if settings.eos is not None:
        suffix = _ids("--eos", settings.eos, definition, source.name)
    chosen: EngineName = "reference"
    if engine == "auto" and not isinstance(definition, SentencePieceModel):
        chosen = choose_engine(definition, parse_special)
    spec = TokenizerSpec(
        name=as_line(storage.shown(source.name)),
        revision=source.revision,
        file=SENTENCEPIECE_FILE if source.kind == SENTENCEPIECE_FILE else kinds.TOKENIZER,
        hash=checksum(definition.data),
        engine=chosen,
        highest_id=definition.highest_id(),
        prefix=prefix,
        suffix=suffix,
        parse_special=parse_special,
        eos_id=eos_id,
        bos_id=definition.roles["bos"],
        pad_id=definition.roles["pad"],
        mask_id=definition.roles["mask"],
        special_ids=definition.special_ids,
        token_texts=tuple((i, definition.token(i)) for i in sorted({*prefix, *suffix})),
        named_tokens=_named_tokens(definition, prefix, suffix),
    )
    return spec, definition.data


def _named_tokens(
    definition: "Definition | SentencePieceModel", prefix: tuple[int, ...], suffix: tuple[int, ...]
) -> tuple[tuple[str, str], ...]:
    """A model learns to start and end documents as the dataset does, so those tokens win.

    An ordinary token gets no role, which would change how text is encoded.
    """
    special, roles = set(definition.special_ids), dict(definition.roles)
    for role, ids in ("bos", prefix[:1]), ("eos", suffix[-1:]):
        if special.intersection(ids):
            roles[role] = ids[0]
    named = {role: definition.token(i) for role, i in roles.items() if i is not None}
    return tuple(sorted((f"{role}_token", token) for role, token in named.items()))


def _ids(
    flag: str, token: str, definition: "Definition | SentencePieceModel", name: str
) -> tuple[int, ...]:
    if token == "none":
        return ()
    found = definition.token_id(token)
    if found is None:
        raise UsageError(
            f"tokenizer {name} has no token {token!r}; set {flag} to one of its "
            f"tokens{_examples(definition)} or to none"
        )
    return (found,)


def _examples(definition: "Definition | SentencePieceModel") -> str:
    tokens = [repr(definition.token(i)) for i in definition.special_ids[:5]]
    return f" (it has {', '.join(tokens)})" if tokens else ""


def _cache_key(source: TokenizerFiles, *settings: object) -> str:
    """Names all that a resolution depends on: files, settings, libraries and this very code."""
    libraries = ["tokenizers", "gigatoken", "tokie", "sentencepiece", "transformers"]
    code = sorted(Path(__file__).parent.glob("*.py"))
    facts = (
        source.name,
        source.revision,
        settings,
        sorted((file, checksum(data)) for file, data in source.files.items()),
        versions(libraries),
        [checksum(path.read_bytes()) for path in code],
    )
    return checksum(to_json(facts))
