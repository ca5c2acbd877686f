"""The token that each row of an embedding stands for, whichever files the tokenizer is saved in."""

import hashlib
from pathlib import Path
from typing import Any

from secagg.errors import UsageError
from secagg.modelfiles import limits
from secagg.modelfiles.pretrained import config_at
from secagg.modelfiles.settings import Stated

_JSON = ("vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "entity_vocab.json")
_LINES = ("vocab.txt", "dict.txt")
_BINARY = ("*.model", "*.spm", "*.tiktoken")
Tokens = dict[str, Any]  # by row


def _inverted(rows: dict[str, Any]) -> Tokens:
    return {str(row): token for token, row in rows.items()}


def lines_of(path: Path) -> list[str]:
    text = limits.read_small(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    if text.count("\n") > limits.ITEMS:
        raise UsageError(f"{path} has more than the limit of {limits.ITEMS:,} lines")
    return text.rstrip("\n").split("\n")


def _listed(path: Path) -> Tokens:
    if path.suffix == ".json":
        return _inverted(config_at(path))
    return {str(row): token for row, token in enumerate(lines_of(path))}


def _tokenizer(folder: Path) -> tuple[Tokens, Tokens] | None:
    """Return the vocabulary and the added tokens in tokenizer.json, if there is one."""
    document = config_at(path := folder / "tokenizer.json")
    try:
        if (vocab := document.get("model", {}).get("vocab")) is None:
            return None
        if isinstance(vocab, list):  # pairs of a token and its score
            vocab = {str(row): entry[0] for row, entry in enumerate(vocab)}
        else:
            vocab = _inverted(vocab)
        return vocab, {str(t["id"]): t["content"] for t in document.get("added_tokens") or ()}
    except (AttributeError, LookupError, TypeError):
        raise UsageError(f"{path} is not a tokenizer; save the tokenizer again") from None


def _added(folder: Path) -> Tokens:
    """Return the added tokens of a tokenizer that has no tokenizer.json."""
    added = _inverted(config_at(folder / "added_tokens.json"))
    listed = config_at(folder / "tokenizer_config.json").get("added_tokens_decoder")
    for row, token in listed.items() if isinstance(listed, dict) else ():
        added[row] = token.get("content") if isinstance(token, dict) else token
    return added


def of(folder: Path, saved: list[Path]) -> Stated:
    """Yield what the tokenizer in this folder says. `saved` has the files of the model's own."""
    lists = {path.name: _listed(path) for path in saved if path.name in _JSON + _LINES}
    first = lists.get("vocab.json") or lists.get("vocab.txt")
    if whole := _tokenizer(folder) or (first and (first, _added(folder))):
        vocab, added = whole
        # Converters differ in whether a special token is in the vocabulary, or is added to it.
        yield "the tokenizer's vocabulary and added tokens", vocab | added
    yield from ((f"the vocabulary in {name}", tokens) for name, tokens in lists.items())
    if added := _inverted(config_at(folder / "added_tokens.json")):
        yield "the tokens in added_tokens.json", added
    for path in saved:
        if any(map(path.match, _BINARY)):
            digest = hashlib.sha256(limits.read_small(path)).hexdigest()
            yield f"the vocabulary in {path.name}", digest
