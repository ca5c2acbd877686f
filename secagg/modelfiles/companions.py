"""The files that a folder's weights need beside them: configs, a tokenizer and any model code.

Anything else in a site's folder may be private, so only these are ever copied.
"""

import json
import re
from pathlib import Path
from typing import Any

from secagg.modelfiles import limits
from secagg.modelfiles.pretrained import Folder, config_at

_CONFIGS = (
    "adapter|generation|(audio_|whitespace|phrase)?tokenizer|(video_)?preprocessor|processor"
    "|sentence_[a-z-]+|router|wordembedding|cnn|lstm|scheduler"
)
_SAVED = re.compile(
    rf"(({_CONFIGS})_)?config\.json|(modules|model_index|config_sentence_transformers|idf)\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|normalizer|chat_template|tekken|emoji)\.json"
    r"|(byte_maps|word_shape|word_pronunciation|(entity_|target_)?vocab|vocab-(src|tgt))\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|chat_template\.jinja"
    r"|.*\.(tiktoken|spm)"
    r"|(\w*tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model(\.v\w+)?"
    r"|(configuration|modeling|tokenization|(image_)?processing)_\w+\.py"
)
# How a config names a class in a file beside it, and how that file imports another.
_CODE = re.compile(rb'"(\w+)\.[A-Z]\w*"|from \.(\w+) import|from \. import (\w+)')
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def in_module(module: Path) -> list[Path]:
    present = {path.name: path for path in sorted(module.glob("*")) if not path.is_dir()}
    paths = [path for name, path in present.items() if _SAVED.fullmatch(name)]
    for path in paths:  # which grows
        if path.name.endswith((".py", "config.json", "modules.json")):
            found = _CODE.findall(limits.read_small(path))
            code = {present.get(b"".join(groups).decode() + ".py") for groups in found}
            paths += sorted(filter(None, code - set(paths)))
    return paths + sorted(module.glob("additional_chat_templates/*.jinja"))


def of(folder: Folder) -> dict[str, Path]:
    """Return these files by their places in the folder."""
    return {
        prefix + path.relative_to(module).as_posix(): path
        for prefix, module in folder.modules.items()
        for path in in_module(module)
    }


def copy(folder: Folder, target: Path) -> None:
    for place, path in of(folder).items():
        (target / place).parent.mkdir(exist_ok=True)
        (target / place).write_bytes(limits.read_small(path))


def restate_dtype(config: Path, dtype: str) -> None:
    """Put this dtype in place of the one that a config states, which transformers would cast to."""

    def restated(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: restated(name, inner) for name, inner in value.items()}
        return dtype if key in ("dtype", "torch_dtype") and value in _FLOATS else value

    if (new := restated("", old := config_at(config))) != old:
        config.write_text(json.dumps(new, indent=2) + "\n")
