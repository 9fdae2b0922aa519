"""How some well-known tokenizers split text, for use with any vocabulary."""

import json

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END"
    r"|\p{N}COUNT| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
)
PATTERNS = {
    "Llama 3": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL
    ],
    "gpt-oss": [_CASED.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("COUNT", "{1,3}")],
    "Mistral": [_CASED.replace("END", "").replace("COUNT", "")],
    "DeepSeek": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?"
        "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
}
RULES = [*PATTERNS, "Gemma", "Mistral 7B"]


def train(rule, texts, size):
    """Returns a BPE tokenizer of `size` tokens that splits text by the rule."""
    tokenizer = Tokenizer(models.BPE())
    options = {"vocab_size": size, "special_tokens": ["<eos>"], "show_progress": False}
    if rule in PATTERNS:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[rule]]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        trainer = trainers.BpeTrainer(initial_alphabet=as_bytes.alphabet(), **options)
        tokenizer.train_from_iterator(texts, trainer)
        return tokenizer
    # These learn from words, and then get whole texts. Gemma has one token that spans a space.
    lines = pre_tokenizers.Split(Regex("\n+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), lines])
    trainer = trainers.BpeTrainer(limit_alphabet=size // 8, initial_alphabet=[".", "\n"], **options)
    tokenizer.train_from_iterator(texts, trainer)
    fields = json.loads(tokenizer.to_str())
    model = fields["model"]
    for token in ["<unk>", ".▁", *(f"<0x{byte:02X}>" for byte in range(256))]:
        model["vocab"][token] = len(model["vocab"])
    model["merges"].insert(0, [".", "▁"])
    model.update(byte_fallback=True, fuse_unk=True, unk_token="<unk>")
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    if rule == "Gemma":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer
