"""Random products under masks that bound their depth, choose its sections or discard their results."""

from hypothesis import strategies as st

from kgen.verify.choices import Choices

_ON_DEPTH = [
    "k <= i",
    "k > 2 * j - 9",
    "abs(k - i) < 20",
    "k < count",
    "k < of_row % 128",
    "k >= of_column",
    "k // 16 == i // 16",
    "k < of_batch",
    "k + of_batch < of_row",
    "k % 3 != 1",
]
_ON_SECTIONS = [
    "e == of_row % 4",
    "e == of_column",
    "(start % 64 <= i) & (i < end % 128)",
    "(end.at(e=e - 1, outside=0) <= j) & (j < end)",
    "start < end",
    "k < end % 128",
    "e <= i // 8",
]
_AFTER = [
    "{}",
    "{}",
    "{} * of_row",
    "where(j <= i, {}, -1)",
    "where(i < count, 0, {})",
    "where((of_row % 64 < j) & (j < 70), {}, 1)",
    "max({}, over=j, where=j > i, empty=0)",
]
_INDICES = {"of_row": "i", "of_column": "j", "of_batch": "s", "start": "e", "end": "e"}


@st.composite
def masked_product_specs(draw):
    choose = Choices.varied(draw)
    has_sections, index = choose.chance(0.5), choose.pick(["int8", "uint8", "int32", "int64"])
    tests = choose.sample(_ON_SECTIONS, choose.pick([1, 1, 2])) if has_sections else []
    tests += choose.sample(_ON_DEPTH, choose.pick([0, 1] if has_sections else [0, 1, 1, 1, 2, 3]))
    mask = " & ".join(f"({test})" for test in tests) or "count > 0"
    is_picked = not has_sections and choose.chance(0.4)
    owner, outside = choose.pick(["of_batch", "of_row"]), choose.pick(["0", "'edge'"])
    b = f"b.at(e={owner} % 5, outside={outside})" if is_picked else "b"
    over = "(e, k)" if has_sections else "k"
    spellings = [f"a * {b}, where={mask}"] * 3 + [f"({mask}) * a * {b}", f"where({mask}, a * {b}, 0)"]
    after = choose.pick(_AFTER)
    value = after.format(f"sum({choose.pick(spellings)}, over={over})")
    batch = "s" * ("of_batch" in value)
    axes = {"a": "ik" + "e" * (has_sections and choose.chance(0.3)), "b": "jk"}
    outer = {"a": batch if is_picked else "", "b": "e" * (has_sections or is_picked)}
    inputs = {n: f"T[{', '.join([*outer[n], *choose.sample(own, len(own))])}]" for n, own in axes.items()}
    kept = [*batch, "i"] + ["j"] * ("over=j" not in after)
    return {
        "types": {"T": choose.pick([["bfloat16", "float16"], "floats", ["int8", "uint8"]])},
        "inputs": inputs | {name: f"{index}[{axis}]" for name, axis in _INDICES.items() if name in value},
        "params": {"count": 37},
        "outputs": {"y": f"{choose.pick(['float32', 'float16'])}[{', '.join(kept)}]"},
        "compute": {"y": value},
    }
