"""The words of a command line, as an op and the arguments of a call."""

import ast
import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kgen import ops
from kgen.api.op import Op, load
from kgen.call import resolve
from kgen.cli.files import file_named, read_array
from kgen.dtypes import DTYPES, Array
from kgen.errors import CallError, SpecError, did_you_mean
from kgen.lang.program import resolve_types, typical_program
from kgen.lang.shapes import WrongLength
from kgen.runtime.arrays import phantom

# A typical call has about this many elements in its largest input.
_TYPICAL_BITS = 24
_DESCRIPTION = re.compile(r"(\w+)\[([\d\s,]*)\]")
_WORDS = {"true": True, "false": False, "none": None}


def find_op(spec: str) -> Op:
    """`spec` is a file, or the name of a stock op."""
    if spec in dir(ops) and not Path(spec).is_file():
        op: Op = getattr(ops, spec)
        return op
    if not Path(spec).exists():
        raise SpecError(
            f"`{spec}` is neither a file nor a stock op.{did_you_mean(spec, dir(ops))} See `kgen list`."
        )
    return load(spec)


def parse_arguments(op: Op, words: Sequence[str], *, described: bool) -> dict[str, Any]:
    """With `described`, an input may be a dtype and a shape alone, and has no contents to read."""
    arguments: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise CallError(
                f"{op.name}: an argument is NAME=VALUE, but got `{word}`. Its names: {op.__signature__}."
            )
        if name in arguments or name == "out":
            raise CallError(
                f"{op.name}: `{name}` is given twice."
                if name in arguments
                else "Name the output file with `-o`."
            )
        if name in op.spec.inputs:
            arguments[name] = _input(op, name, text, described)
        else:
            is_word = name in op.spec.params and op.spec.params[name].choices
            arguments[name] = text if is_word else _literal(text)
    return arguments


def _literal(text: str) -> Any:
    if "#" in text:  # Python would take the rest for a comment.
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # As for the `1in` of 1in.npy.
            return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return float(text) if re.fullmatch(r"[-+]?(inf|nan)", text) else text


def _input(op: Op, name: str, text: str, described: bool) -> Any:
    if match := _DESCRIPTION.fullmatch(text):
        if match[1] not in DTYPES:
            raise CallError(
                f"{op.name}: `{name}` has the unknown dtype `{match[1]}`.{did_you_mean(match[1], DTYPES)}"
            )
        if not described:
            raise CallError(f"{op.name}: `{name}` needs contents to run on. Give an image or a .npy file.")
        return _described(DTYPES[match[1]].numpy, tuple(map(int, re.findall(r"\d+", match[2]))))
    value = _literal(text)
    if isinstance(value, str):
        return read_array(name, value, op.spec.inputs[name].spelt)
    if os.path.isfile(text):
        raise CallError(
            f"{op.name}: `{name}={text}` is both a value and a file. Write ./{text} for the file, or "
            f"({text}) for the value."
        )
    return value


def files_among(op: Op, words: Sequence[str]) -> list[Path]:
    """Those that `parse_arguments` reads."""
    texts = (_literal(text) for name, _, text in (w.partition("=") for w in words) if name in op.spec.inputs)
    return [file_named(text)[0] for text in texts if isinstance(text, str)]


def _described(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    try:
        return phantom(dtype, shape)
    except (ValueError, OverflowError) as error:
        raise CallError(f"no array can have the shape {shape}: {error}") from None


def typical_arguments(op: Op, given: dict[str, Any]) -> dict[str, Any]:
    """Fills in the inputs of a large, dense call, if none were given."""
    spec = op.spec
    if given.keys() & spec.inputs.keys():
        return given
    if spec.example:
        for word in spec.example:
            name, _, text = word.partition("=")
            if name in spec.inputs and not _DESCRIPTION.fullmatch(text):
                raise (spec.site / "example").error(
                    f"expected a dtype and a shape, such as {name}=float32[8,8]."
                )
        return parse_arguments(op, spec.example, described=True) | given
    types = resolve_types(spec, dict(typical_program(spec).variant.types))
    rank = max((len(tensor.axes) for tensor in spec.inputs.values()), default=1)
    lengths = dict.fromkeys(spec.axes, 2 ** (_TYPICAL_BITS // max(rank, 1)))

    def arguments() -> dict[str, Any]:
        inputs = spec.inputs.items()
        return {
            n: _described(
                types[t.type].numpy, tuple(math.prod(lengths[a] for a in axes) for axes in t.dimensions)
            )
            for n, t in inputs
        } | given

    for _ in spec.sizes:
        try:
            resolve(spec, (), arguments())
        except WrongLength as error:
            lengths |= error.lengths
    return arguments()
