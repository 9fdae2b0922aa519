"""Settles, once and in the launcher, which tokenizer a build uses and which engine runs it."""

from typing import TYPE_CHECKING

import xxhash

from preshuffle._errors import UsageError
from preshuffle._tokenizing import cache, sources
from preshuffle._tokenizing.settings import TokenizerSettings
from preshuffle._tokenizing.spec import TokenizerSpec

if TYPE_CHECKING:
    from preshuffle._tokenizing.definition import Definition


def resolve_tokenizer(
    settings: TokenizerSettings, engine: str = "auto", *, own_special_tokens: bool = False
) -> tuple[TokenizerSpec, bytes]:
    """Returns the tokenizer's record and the tokenizer.json that workers load.

    With `own_special_tokens`, documents are wrapped as the tokenizer's post-processor would
    ([CLS] and [SEP]) unless --bos or --eos says otherwise, and it need not have an EOS.
    """
    if engine not in ("auto", "reference"):
        raise UsageError(f"--tokenizer-engine takes one of auto, reference, not {engine!r}")
    source = sources.fetch(settings.tokenizer, settings.tokenizer_revision)
    key = cache.key(
        source, settings.special_tokens, settings.eos, settings.bos, engine, own_special_tokens
    )
    resolved = cache.load(key)
    if resolved is None:
        resolved = _resolve(source, settings, engine, own_special_tokens)
        cache.store(key, *resolved)
    return resolved


def _resolve(
    source: sources.Source, settings: TokenizerSettings, engine: str, own_special_tokens: bool
) -> tuple[TokenizerSpec, bytes]:
    # Imported here so that a launch that finds its answer in the cache loads no engine.
    from preshuffle._tokenizing.definition import define
    from preshuffle._tokenizing.probe import choose_engine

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
    parse_special = settings.special_tokens == "parse"
    spec = TokenizerSpec(
        name=source.name,
        revision=source.revision,
        file=sources.TOKENIZER,
        hash=xxhash.xxh3_128_hexdigest(definition.data),
        engine=choose_engine(definition, parse_special) if engine == "auto" else "reference",
        highest_id=definition.highest_id(),
        prefix=prefix,
        suffix=suffix,
        parse_special=parse_special,
        eos_id=eos_id,
        bos_id=definition.roles["bos"],
        pad_id=definition.roles["pad"],
        mask_id=definition.roles["mask"],
        special_ids=definition.special_ids,
    )
    return spec, definition.data


def _ids(flag: str, token: str, definition: "Definition", name: str) -> tuple[int, ...]:
    if token == "none":
        return ()
    found = definition.tokenizer.token_to_id(token)
    if found is None:
        raise UsageError(
            f"tokenizer {name} has no token {token!r}; set {flag} to one of its "
            f"tokens{_examples(definition)} or to none"
        )
    return (found,)


def _examples(definition: "Definition") -> str:
    tokens = [repr(definition.tokenizer.id_to_token(i)) for i in definition.special_ids[:5]]
    return f" (it has {', '.join(tokens)})" if tokens else ""
