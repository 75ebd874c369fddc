"""TOML to a Spec. Everything that can be checked without dtypes is checked here."""

import ast
import keyword
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar, get_args

from kgen.dtypes import DTYPES, GROUPS, INT64, DType
from kgen.errors import SpecError, did_you_mean
from kgen.ir.nodes import BATCH
from kgen.lang.implied import with_implied_sizes
from kgen.lang.spec import (
    AxisOption,
    Combine,
    DerivedType,
    Parameter,
    ReducerSpec,
    Schedule,
    Spec,
    Tensor,
    undecided,
)
from kgen.lang.syntax import Expression, Mark, Site, parse_expression

MAX_SPEC_CHARACTERS = 200_000
MAX_AXES = 24

_T = TypeVar("_T")
_TABLES = ("types", "inputs", "outputs", "params", "sizes", "compute", "functions", "reducers")
_KEYS = ("doc", "example", "axis", "require", "schedule", *_TABLES)
_MISPLACED = "goes above the first [table]. Below one, TOML takes it as a part of that table."
_KINDS = {str: "a string", dict: "a table", list: "a list", bool: "true or false", int: "an integer"}


def parse_text(text: str, name: str, file: str) -> Spec:
    site = Site(file, text := text.removeprefix("\ufeff").replace("\r\n", "\n"))
    if len(text) > MAX_SPEC_CHARACTERS:
        raise site.error(f"a spec may have {MAX_SPEC_CHARACTERS:,} characters.")
    try:
        keys = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_toml(str(error), site) from None
    return parse_keys(keys, name, site)


def _not_toml(problem: str, site: Site) -> SpecError:
    found = re.fullmatch(r"(.*) \(at (?:line (\d+), column (\d+)|end of document)\)", problem, re.DOTALL)
    if not found:
        return site.error(f"this is not TOML: {problem}.")
    lines = site.text.split("\n")
    number = int(found[2] or len(lines))
    line, column = lines[number - 1], int(found[3] or len(lines[-1])) - 1
    hints = {
        r"[^\S \t\r]|[\u200b\ufeff]": "This line has a no-break or invisible space. Use a plain one.",
        "[\u201c\u201d\u2018\u2019]": "These are curly quotes. Use plain ones.",
        r"=\s*(True|False)\s*$": "TOML writes `true` and `false` in lower case.",
        r"""=\s*[^\s"'\[{]""": "Expressions and types go in quotes.",
        r'=\s*"[^"]*$': 'A text of several lines goes in triple quotes: """...""".',
        r'=\s*"[^"]*"[^"#]+"': "Inside double quotes, use single ones.",
    }
    hint = next((f" {hint}" for pattern, hint in hints.items() if re.search(pattern, line)), "")
    cause = "this key is given twice." if "overwrite" in found[1] else f"this is not TOML: {found[1]}.{hint}"
    return site.error(cause, Mark(line, max(column, 0), column + 1), number)


def parse_keys(keys: Mapping[str, Any], name: str, site: Site) -> Spec:
    _only(keys, _KEYS, site)

    def table(key: str) -> Iterator[tuple[str, Any, Site]]:
        for entry, value in _expect(keys.get(key, {}), dict, site / key).items():
            named = entry == "axis" and isinstance(value, dict) and "name" in value
            if named or (entry in ("axis", "require") and key in ("types", "inputs", "outputs", "compute")):
                raise (site / key / entry).error(f"`{entry}` {_MISPLACED}")
            yield _name(entry, site / key / str(entry)), value, site / key / entry

    types: dict[str, tuple[DType, ...]] = {}
    derived: dict[str, DerivedType] = {}
    for entry, value, at in table("types"):
        if entry in DTYPES:
            raise at.error(f"`{entry}` is a dtype, so it cannot name a type variable.")
        if isinstance(value, dict):
            derived[entry] = _derived_type(value, [*types, *derived], at)
        else:
            types[entry] = _dtypes(value, at)
    known = [*DTYPES, *types, *derived]
    require = listed(keys.get("require", []))
    spec = Spec(
        name=name,
        site=site,
        keys=keys,
        doc=_expect(keys.get("doc", ""), str, site / "doc").strip(),
        example=tuple(_expect(word, str, site / "example") for word in listed(keys.get("example", []))),
        axis=_axis(keys["axis"], site / "axis") if "axis" in keys else None,
        require=tuple(_expression(text, site / "require") for text in require),
        types=types,
        derived_types=derived,
        inputs={entry: _input(value, known, at) for entry, value, at in table("inputs")},
        outputs={entry: _output(value, known, at) for entry, value, at in table("outputs")},
        updates={
            entry: _expect(value["updates"], str, at / "updates")
            for entry, value, at in table("outputs")
            if isinstance(value, dict) and "updates" in value
        },
        params={entry: _parameter(value, at) for entry, value, at in table("params")},
        sizes={entry: _expression(value, at) for entry, value, at in table("sizes")},
        compute={entry: _expression(value, at) for entry, value, at in table("compute")},
        functions={entry: parse_function(value, at) for entry, value, at in table("functions")},
        reducers={entry: parse_reducer(entry, value, at) for entry, value, at in table("reducers")},
        schedules=tuple(
            parse_schedule(value, site / "schedule") for value in listed(keys.get("schedule", []))
        ),
    )
    spec = with_implied_sizes(spec)
    _check_names(spec)
    _check_axes(spec)
    _check_updates(spec)
    # The caller may go on to change its own. They are copied last, once they are known to be plain values.
    return replace(spec, keys=deepcopy(dict(keys)))


def parse_schedule(value: Any, site: Site) -> Schedule:
    keys = _expect(value, dict, site)
    _only(keys, ("threads", "vector", "tile", "combine", "when", "backward"), site)
    threads, vector, combine = keys.get("threads"), keys.get("vector"), keys.get("combine")
    if threads is not None and not (
        32 <= _expect(threads, int, site / "threads") <= 1024 and threads % 32 == 0
    ):
        raise (site / "threads").error(f"expected a multiple of 32 up to 1024, got {threads}.")
    if vector is not None and _expect(vector, int, site / "vector") < 1:
        raise (site / "vector").error(f"expected 1 or more, got {vector}.")
    if combine is not None and combine not in get_args(Combine):
        raise (site / "combine").error(f"expected one of {get_args(Combine)}, got {combine!r}.")
    tile = _expect(keys.get("tile", {}), dict, site / "tile")
    for axis, length in tile.items():
        if _expect(length, int, site / "tile" / axis) < 1:
            raise (site / "tile" / axis).error(f"expected 1 or more, got {length}.")
    when = _expression(keys["when"], site / "when") if "when" in keys else None
    backward = _expect(keys.get("backward", False), bool, site / "backward")
    return Schedule(threads, vector, tuple(tile.items()), combine, when, backward)


def check_tile_axes(spec: Spec) -> None:
    for axis, _ in (entry for schedule in spec.schedules for entry in schedule.tile):
        if axis not in spec.axes:
            message = f"there is no axis `{axis}`.{did_you_mean(axis, spec.axes)}"
            raise (spec.site / "schedule" / "tile").error(message)


def parse_function(value: Any, site: Site) -> Expression:
    expression = _expression(value, site)
    tree = expression.tree
    if not isinstance(tree, ast.Lambda):
        raise expression.error(tree, 'a function is a lambda, such as "lambda x: x * x".')
    if tree.args.vararg or tree.args.kwarg or tree.args.kwonlyargs or tree.args.posonlyargs:
        raise expression.error(tree, "a function takes plain arguments, with no `*` or `/`.")
    if len({arg.arg for arg in tree.args.args}) < len(tree.args.args):
        raise expression.error(tree, "two arguments have one name.")
    return expression


def parse_reducer(name: str, value: Any, site: Site) -> ReducerSpec:
    keys = _expect(value, dict, site)
    required = ("args", "empty", "lift", "combine", "finish")
    _only(keys, required, site)
    if missing := [key for key in required if key not in keys]:
        raise site.error(f"a reducer needs `{missing[0]}`.")
    args = tuple(_name(arg, site / "args") for arg in _expect(keys["args"], list, site / "args"))
    if not args or len(set(args)) < len(args):
        raise (site / "args").error("expected one or more different names.")
    empty, lift, combine = (parse_rules(keys[key], site / key) for key in required[1:4])
    if not empty:
        raise (site / "empty").error("a reducer needs at least one field.")
    for key, rules in (("lift", lift), ("combine", combine)):
        if rules.keys() != empty.keys():
            raise (site / key).error(f"expected the fields of `empty`: {', '.join(empty)}.")
    return ReducerSpec(name, args, empty, lift, combine, _expression(keys["finish"], site / "finish"))


def parse_rules(value: Any, site: Site) -> dict[str, Expression]:
    rules = _expect(value, dict, site)
    return {_name(key, site): _expression(text, site / key) for key, text in rules.items()}


def _expect(value: Any, kind: type[_T], site: Site) -> _T:
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
        raise site.error(f"expected {_KINDS[kind]}, got {value!r}.")
    return value


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _only(keys: Mapping[str, Any], allowed: Collection[str], site: Site) -> None:
    for key in map(str, keys):
        if key not in allowed:
            if key in ("axis", "require", "doc", "example"):
                raise (site / key).error(f"`{key}` {_MISPLACED}")
            hint = did_you_mean(key, allowed) or f" The keys are {', '.join(allowed)}."
            raise (site / key).error(f"unknown key `{key}`.{hint}")


def _name(name: Any, site: Site) -> str:
    text = _expect(name, str, site)
    # Python folds look-alike letters in expressions, where such a name could never be found.
    if not text.isidentifier() or unicodedata.normalize("NFKC", text) != text:
        raise site.error(f"{text!r} is not a name. Use letters, digits and underscores.")
    if keyword.iskeyword(text):
        raise site.error(f"`{text}` is a Python keyword, so an expression could not use it.")
    return text


def _expression(value: Any, site: Site) -> Expression:
    text = repr(value) if isinstance(value, int | float) else _expect(value, str, site)
    return parse_expression(text, site)


def _dtypes(value: Any, site: Site) -> tuple[DType, ...]:
    found: list[DType] = []
    for word in listed(value):
        if _expect(word, str, site) not in DTYPES and word not in GROUPS:
            raise site.error(f"unknown dtype `{word}`.{did_you_mean(word, [*DTYPES, *GROUPS])}")
        found += GROUPS.get(word) or [DTYPES[word]]
    if not found:
        raise site.error("expected at least one dtype.")
    return tuple(dict.fromkeys(found))


def _type(word: Any, known: Collection[str], site: Site) -> str:
    if _expect(word, str, site) not in known:
        raise site.error(f"unknown dtype or type variable `{word}`.{did_you_mean(word, known)}")
    return str(word)


def _derived_type(keys: dict[str, Any], earlier: list[str], site: Site) -> DerivedType:
    if keys.get("of") not in earlier:
        raise site.error("a derived type needs `of`, naming a type variable above it.")
    cases = tuple(
        (_dtypes(key, site), _type(result, [*DTYPES, *earlier], site))
        for key, result in keys.items()
        if key != "of"
    )
    return DerivedType(keys["of"], cases)


def _tensor(value: Any, known: Collection[str], site: Site) -> Tensor:
    match = re.fullmatch(r"\s*([\w.]+)\s*\[(.*)\]\s*", _expect(value, str, site), re.DOTALL)
    if not match:
        raise site.error(f'expected a dtype and axes, such as "float32[i, j]", got {value!r}.')
    dimensions = tuple(_dimension(word, site) for word in _words(match[2]))
    tensor = Tensor(_type(match[1], known, site), dimensions)
    if len(set(tensor.axes)) < len(tensor.axes):
        raise site.error("an axis may appear once. For a diagonal, use `x.at(j=i)`.")
    return tensor


def _words(text: str) -> list[str]:
    """What is between the commas, but for those in brackets."""
    found = [""]
    for token in re.findall(r"\([^()]*\)|.", text.strip().removesuffix(","), re.DOTALL):
        if token == ",":
            found.append("")
        else:
            found[-1] += token
    return [word.strip() for word in found] if text.strip() else []


def _dimension(text: str, site: Site) -> tuple[str, ...]:
    words = _words(text[1:-1]) if text[:1] + text[-1:] == "()" else [text]
    if not words or any({*word} & {*"()*"} for word in words):
        raise site.error(f"a dimension of several axes is written as in `(g, c)`, and not as `{text}`.")
    if number := next((word for word in words if word.isdigit() and word != "1"), None):
        raise site.error(
            f"`{number}` is a length, and axes have names. Name it, and fix it under [sizes]: c = {number}."
        )
    return tuple(word if word == BATCH else _name(word, site) for word in words if word != "1")


def _input(value: Any, known: Collection[str], site: Site) -> Tensor:
    if not isinstance(value, dict):
        return _tensor(value, known, site)
    _only(value, ("type", "default"), site)
    tensor, default = _tensor(value.get("type"), known, site / "type"), value.get("default")
    if default is not None and not isinstance(default, int | float):
        raise (site / "default").error(f"expected a number, got {default!r}.")
    return replace(tensor, default=default)


def _output(value: Any, known: Collection[str], site: Site) -> Tensor:
    if not isinstance(value, dict):
        return _tensor(value, known, site)
    _only(value, ("type", "updates"), site)
    return _tensor(value.get("type"), known, site / "type")


def _parameter(value: Any, site: Site) -> Parameter:
    items = listed(value)
    if items and all(isinstance(item, str) for item in items):
        return Parameter(items[0], tuple(dict.fromkeys(items)))
    if not items or not all(isinstance(item, int | float) for item in items):
        raise site.error(f"expected a number, a list of numbers or a list of words, got {value!r}.")
    if not all(isinstance(item, float) or INT64.holds(item) for item in items):
        raise site.error(f"{value} does not fit in int64.")
    if not isinstance(value, list | tuple):
        return Parameter(value)
    kind = next(kind for kind in (float, int, bool) if kind in map(type, items))
    return Parameter(tuple(map(kind, items)))


def _axis(value: Any, site: Site) -> AxisOption:
    keys = _expect(value, dict, site)
    _only(keys, ("name", "default"), site)
    name, default = _name(keys.get("name"), site / "name"), keys.get("default", -1)
    if default == "all":
        return AxisOption(name, None)
    return AxisOption(name, tuple(_expect(d, int, site / "default") for d in listed(default)))


def _check_names(spec: Spec) -> None:
    site = spec.site
    if not spec.outputs:
        raise site.error("a spec needs [outputs].")
    owners = dict.fromkeys(spec.axes, "an axis")
    for key, names, owner in (
        ("types", [*spec.types, *spec.derived_types], "a type"),
        ("inputs", spec.inputs, "an input"),
        ("params", spec.params, "a param"),
        ("compute", spec.compute, "a computed name"),
    ):
        for name in names:
            if name in owners:
                raise (site / key / name).error(f"`{name}` is already {owners[name]}.")
            owners[name] = owner
    taken = ["out", *(["axis", "keepdims"] if spec.axis else [])]
    for name in taken:
        if name in (*spec.inputs, *spec.params, *spec.free_types):
            raise site.error(f"`{name}` is a keyword of the call, so it cannot be {owners[name]}.")
    for name in spec.outputs:
        if name not in spec.compute:
            hint = did_you_mean(name, spec.compute.keys() - spec.outputs.keys())
            raise (site / "outputs" / name).error(f"[compute] does not define `{name}`.{hint}")
        if name.startswith("_"):
            raise (site / "outputs" / name).error("an output's name cannot start with `_`.")
    for name in spec.reducers.keys() & spec.functions.keys():
        raise (site / "reducers" / name).error(f"`{name}` is already a function.")


def _check_updates(spec: Spec) -> None:
    owners: dict[str, str] = {}
    for name, source in spec.updates.items():
        site = spec.site / "outputs" / name / "updates"
        if source not in spec.inputs:
            raise site.error(f"there is no input `{source}`.{did_you_mean(source, spec.inputs)}")
        if spec.inputs[source].optional:
            raise site.error(f"`{source}` is optional, so there may be no array to update.")
        if owners.setdefault(source, name) != name:
            raise site.error(f"`{owners[source]}` already updates `{source}`, which can hold one result.")
        types = spec.outputs[name].type, spec.inputs[source].type
        if types[0] != types[1] and all(word in DTYPES for word in types):
            raise site.error(f"`{name}` is {types[0]}, so it cannot update `{source}`, which is {types[1]}.")


def _check_axes(spec: Spec) -> None:
    site = spec.site
    if len(spec.axes) > MAX_AXES:
        raise site.error(f"a spec may have {MAX_AXES} axes, and this has {len(spec.axes)}.")
    fixed = {axis for tensor in spec.inputs.values() for axis in tensor.axes} | set(spec.sizes)
    for name, tensor in spec.outputs.items():
        for axis in tensor.axes:
            if axis not in fixed:
                remedy = did_you_mean(axis, fixed) or " Put it on an input or in [sizes]."
                message = f"nothing gives the length of `{axis}`.{remedy}"
                raise (site / "outputs" / name).error(message)
    if spec.axis and not any(map(spec.is_placed, spec.inputs.values())):
        raise (site / "axis").error(f"`axis` needs an input declared `[..., {spec.axis.name}]`.")
    _check_compounds(spec)
    check_tile_axes(spec)


def _check_compounds(spec: Spec) -> None:
    """Each dimension of several axes can give the length of one."""
    known = {axis for tensor in spec.inputs.values() for axis in tensor.plain_axes} | set(spec.sizes)
    compounds = [(name, axes) for name, t in spec.inputs.items() for axes in t.dimensions if len(axes) > 1]
    while solved := [unknown for _, axes in compounds if len(unknown := {*axes} - known) == 1]:
        known.update(*solved)
    for name, axes in compounds:
        site = spec.site / "inputs" / name
        if BATCH in axes:
            raise site.error("in an input, `...` cannot share a dimension with other axes.")
        if missing := [axis for axis in axes if axis not in known]:
            raise site.error(f"{undecided(missing, axes)} Give all but one in [sizes] or on another input.")
