"""Chooses the engine."""

from preshuffle._tokenizing.definition import Definition
from preshuffle._tokenizing.engines import Reference, load_fast
from preshuffle._tokenizing.spec import EngineName


def choose_engine(definition: Definition, parse_special: bool) -> EngineName:
    texts = [b"Hello,  world 123\n\n  it's <|endoftext|>"]
    expected = Reference(definition.tokenizer, parse_special)(texts)[0].tolist()
    names: tuple[EngineName, ...] = ("gigatoken", "tokie")
    for name in names:
        try:
            if load_fast(name, definition.data)(texts)[0].tolist() == expected:
                return name
        except Exception:
            continue
    return "reference"
