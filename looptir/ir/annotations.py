"""The annotations that lowering acts on, and what each takes. Any other key is only a note."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from looptir.ir.builder.operators import describe, to_operand
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Const
from looptir.ir.stmt import (
    DISTRIBUTE,
    FAST_MATH,
    LOCKSTEP,
    ORDER,
    PING_PONG,
    PIPELINE,
    SPECIALIZE,
    STAGES,
    TENSORIZE,
    TURNS,
    Annotations,
    AnnotationValue,
    Block,
    For,
)

MAX_STAGES = 32


class _Values(NamedTuple):
    wanted: str
    accepts: Callable[[object], bool]


def _integers(low: int, high: int) -> _Values:
    return _Values(
        f"an integer from {low} to {high}", lambda v: isinstance(v, int) and low <= v <= high
    )


def _is_list(value: object) -> bool:
    return isinstance(value, tuple) and all(type(number) is int for number in value)


def _is_alignments(value: object) -> bool:
    return isinstance(value, tuple) and all(_is_list(each) and len(each) == 4 for each in value)


_LIST = _Values("a list of integers", _is_list)
_NATURAL = _Values("an integer that is not negative", lambda v: isinstance(v, int) and v >= 0)
_TEXT = _Values("a string", lambda v: isinstance(v, str))
_FLAG = _integers(0, 1)
_KEYS: dict[str, tuple[type[For | Block] | None, _Values]] = {
    TENSORIZE: (Block, _TEXT),
    PIPELINE: (For, _integers(1, MAX_STAGES)),
    SPECIALIZE: (For, _FLAG),
    DISTRIBUTE: (For, _FLAG),
    TURNS: (For, _FLAG),
    PING_PONG: (For, _FLAG),
    FAST_MATH: (None, _integers(0, 2)),
    LOCKSTEP: (For, _FLAG),
    STAGES: (For, _LIST),
    ORDER: (For, _LIST),
    "software_pipeline_async_stages": (For, _LIST),
    "pragma_auto_unroll_max_step": (None, _NATURAL),
    "pragma_unroll_explicit": (None, _NATURAL),
    "pragma_import_c": (None, _TEXT),
    "double_buffer_scope": (Block, _NATURAL),
    "permuted_layout": (Block, _Values("1 or a string", lambda v: isinstance(v, int | str))),
    "buffer_dim_align": (
        Block,
        _Values("a list of [buffer_index, axis, factor, offset]", _is_alignments),
    ),
    "l2_evict": (Block, _Values("'first' or 'last'", lambda v: v in ("first", "last"))),
    "sum_in_levels": (Block, _integers(2, 1 << 30)),
}


def misuse(node: For | Block, key: str, value: object) -> tuple[str, str] | None:
    """Why `node` cannot have this annotation, and what to do instead."""
    if key not in _KEYS:
        return None
    kind, values = _KEYS[key]
    if kind and not isinstance(node, kind):
        place = "a loop" if kind is For else "a block"
        return f"{key} means something only on {place}", f"annotate {place}"
    if not values.accepts(value):
        return f"{key} takes {values.wanted}, not {describe(value)}", "correct the annotation"
    return None


def to_annotations(mapping: object) -> Annotations:
    if mapping is None:
        return ()
    if not isinstance(mapping, dict) or not all(isinstance(key, str) for key in mapping):
        raise ScriptError(f"annotations are a dict with strings as keys, not {describe(mapping)}")
    return tuple((key, to_annotation_value(mapping[key])) for key in sorted(mapping))


def to_annotation_value(value: object) -> AnnotationValue:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, tuple | list):
        return tuple(map(to_annotation_value, value))
    try:
        number = to_operand(value)
    except ScriptError:
        number = None
    if isinstance(number, Const):
        return number.value
    if isinstance(number, int | float):
        return number
    raise ScriptError(
        f"an annotation holds a constant, a string or a list of them, not {describe(value)}"
    )
