"""The stock ops, each loaded from `specs/` when it is first used: `kgen.ops.argmax(x, axis=1)`."""

from kgen import errors as _errors
from kgen import resources as _resources
from kgen.api import op as _op


def __dir__() -> list[str]:
    return sorted(path.stem for path in _resources.SPECS.glob("*.toml"))


def __getattr__(name: str) -> _op.Op:
    if name not in __dir__():
        raise AttributeError(f"there is no stock op `{name}`.{_errors.did_you_mean(name, __dir__())}")
    op: _op.Op = globals().setdefault(name, _op.load(_resources.SPECS / f"{name}.toml"))
    return op
