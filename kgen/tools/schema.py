"""A JSON Schema for specs, with which editors complete and check them."""

from typing import Any, get_args

from kgen.dtypes import DTYPES, GROUPS
from kgen.lang.spec import Combine

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NUMBER: Schema = {"type": ["number", "boolean"]}
_EXPRESSION: Schema = {"type": ["string", "number", "boolean"]}
_POSITIVE: Schema = {"type": "integer", "minimum": 1}


def _one_or_more(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _table(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def _record(required: tuple[str, ...], **keys: tuple[Schema, str]) -> Schema:
    properties = {key: {**value, "description": description} for key, (value, description) in keys.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def schema() -> Schema:
    tensor = {
        **_TEXT,
        "pattern": r"^\s*[^\s\[]+\s*\[[^\]]*\]\s*$",
        "examples": ["float32[i, j]", "T[..., k]", "T[n, (g, c), 1]"],
    }
    optional = _record(
        ("type",), type=(tensor, "A dtype and axes."), default=(_NUMBER, "Its value if it is omitted.")
    )
    updating = _record(
        ("type",), type=(tensor, "A dtype and axes."), updates=(_TEXT, "The input that it is written into.")
    )
    derived = {**_table(_TEXT), "required": ["of"]}
    rules = _table(_EXPRESSION)
    reducer = _record(
        ("args", "empty", "lift", "combine", "finish"),
        args=({"type": "array", "items": _TEXT, "minItems": 1}, "The names of its operands."),
        empty=(rules, "Each field of the state before any element."),
        lift=(rules, "Each field for one element."),
        combine=(rules, "Each field from two states, `a` and `b`."),
        finish=(_EXPRESSION, "The result, from the fields."),
    )
    schedule = _record(
        (),
        when=(_EXPRESSION, "The first schedule whose condition holds applies."),
        backward=({"type": "boolean"}, "The schedule is for the spec's gradient."),
        threads=(
            {"type": "integer", "minimum": 32, "maximum": 1024, "multipleOf": 32},
            "The threads of a block.",
        ),
        vector=(_POSITIVE, "The most points that a thread takes at a step."),
        tile=(_table(_POSITIVE), "The sides of a tile, by axis."),
        combine=({"enum": list(get_args(Combine))}, "How blocks that share a result combine."),
    )
    axis = _record(
        ("name",),
        name=(_TEXT, "The axis that the call's `axis=` places."),
        default=(
            {"anyOf": [{"const": "all"}, _one_or_more({"type": "integer"})]},
            'A dimension, several, or "all".',
        ),
    )
    spec = _record(
        ("outputs", "compute"),
        doc=(_TEXT, "The op's docstring."),
        example=(_one_or_more(_TEXT), 'A typical call, such as ["x=float32[4096,4096]", "axis=0"].'),
        axis=(axis, "Gives the op NumPy's `axis=`."),
        require=(_one_or_more(_EXPRESSION), "Conditions on sizes and params, checked at each call."),
        types=(_table({"anyOf": [_one_or_more({"enum": [*GROUPS, *DTYPES]}), derived]}), "Type variables."),
        inputs=(_table({"anyOf": [tensor, optional]}), "Each input's dtype and axes."),
        outputs=(
            _table({"anyOf": [tensor, updating]}),
            "Each output's dtype and axes, in the order of the results.",
        ),
        params=(_table(_one_or_more(_EXPRESSION)), "Keywords of the call. A list of words is a choice."),
        sizes=(rules, "The length of an axis that no input has, or that is fixed."),
        compute=(rules, "Expressions, in order. Names that are not outputs are temporaries."),
        functions=(
            _table({**_TEXT, "pattern": r"^\s*\(?\s*lambda"}),
            "Lambdas, which see the params and the axes.",
        ),
        reducers=(_table(reducer), "Your own reductions."),
        schedule=(_one_or_more(schedule), "Tiling. It changes speed, never meaning."),
    )
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "kgen spec", **spec}
