"""Numbers as people write them."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_WORDS = ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "missing")
_SYMBOLS = ("", ".", "..", "...", "\u2026", "-", "--", "---", "\u2013", "\u2014", "?", ":", "\\N")
MISSING = frozenset(
    [*_SYMBOLS, "NaN", "NaT", *_WORDS, *map(str.upper, _WORDS), *map(str.title, _WORDS)]
)
TRUTH = {"true": 1, "false": 0, "yes": 1, "no": 0}

_SIGN = "%|[A-Z]{0,2}[$\u00a2-\u00a5\u20a0-\u20bf]|USD|EUR|GBP|CHF"
_SPACES = "[ '\u00a0\u202f\u2019]"
_DIGITS = rf"(?:\d(?:[\d.,]|{_SPACES})*|[.,]\d+)(?:[eE][+-]?\d+)?"
_LOOKS = re.compile(
    rf"[(+\-\u2212]?(?:{_SIGN})?\s*[(+\-\u2212]?{_DIGITS}-?\s*(?:{_SIGN})?\)?|(?i:{'|'.join(TRUTH)})"
)
_PLAIN = re.compile(r"-?\d+(\.\d+)?").fullmatch
_DOTTED_DATE = re.compile(r"\d+\. ?\d\d?\. ?\d|\d{4,} \d").match
_GROUP = {".": ",", ",": "."}
# A number by its decimal mark. Groups have three digits, or in India two before the last three.
_SPELLINGS = {
    ".": r"^[+-]?(([1-9]\d{0,2}(,\d\d\d?)*,\d{3}|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?$",
    ",": r"^[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?$",
}


def looks_like_number(cell: str) -> bool:
    return bool(_PLAIN(cell) or (_LOOKS.fullmatch(cell) and not _DOTTED_DATE(cell)))


def _bare(text: pa.Array) -> pa.Array:
    """Without spaces and the column's one currency or percent sign, and with a plain minus."""
    signed = text.filter(pc.match_substring_regex(text, _SIGN))[:1].to_pylist()
    for sign in re.findall(_SIGN, "".join(signed))[:1]:
        text = pc.replace_substring(text, sign, "")
    for pattern, plain in ((_SPACES, ""), ("\u2212", "-"), (r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2")):
        if pc.any(pc.match_substring_regex(text, pattern)).as_py():
            text = pc.replace_substring_regex(text, pattern, plain)
    return text


def marks_that_fit(text: pa.Array) -> set[str]:
    """The decimal marks under which the most cells are numbers."""
    text = _bare(text)
    fits = {
        mark: pc.sum(pc.match_substring_regex(text, spelling)).as_py() or 0
        for mark, spelling in _SPELLINGS.items()
    }
    return {mark for mark, count in fits.items() if count == max(fits.values())}


def to_floats(text: pa.Array, decimal: str) -> np.ndarray:
    """NaN where a cell is null or no number."""
    with contextlib.suppress(pa.ArrowInvalid):
        if decimal == ".":
            return plain_floats(text)
        if not pc.any(pc.match_substring(text, ".")).as_py():
            return plain_floats(pc.replace_substring(text, ",", "."))
    cells = text.dictionary_encode()
    bare = _bare(cells.dictionary)
    spelt = pc.if_else(pc.match_substring_regex(bare, _SPELLINGS[decimal]), bare, None)
    plain = pc.replace_substring(pc.replace_substring(spelt, _GROUP[decimal], ""), ",", ".")
    truth = pa.array(TRUTH.values(), pa.float64()).take(
        pc.index_in(pc.ascii_lower(bare), pa.array(list(TRUTH)))
    )
    values = pc.coalesce(plain.cast(pa.float64()), truth)
    return values.take(cells.indices).to_numpy(zero_copy_only=False)


def plain_floats(text: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Raises `ArrowInvalid` unless every cell is null or a number as programs write it."""
    text[:100].cast(pa.float64())  # Arrow would go through all cells before it fails
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
