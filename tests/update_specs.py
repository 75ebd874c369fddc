"""Random specs with puts, and with outputs that overwrite inputs which other outputs read too."""

from hypothesis import strategies as st

# What is written, along which axes and where. Remainders keep most indices in range, and make them meet.
PUTS = (
    "v, i=place",
    "v, i=place % (size(i) + 2) - 1",
    "v, i=place % 3, where=keep",
    "v * 2, i=(place + n) % size(i), where=v > 0",
    "v, i=start % 5 - 1 + n",
    "v, i=(start + n) % size(i)",
    "v, i=size(i) - 2 * n",
    "v, i=n // 2",
    "v, i=1",
    "v, i=other % 4 + n, j=j",
    "v.at(j=0, outside=0), i=place % size(i), j=other % size(j)",
    "n, j=each % (size(j) + 1)",
    "7, j=each.at(n=0, outside=0) % size(j)",
    "n, i=(start % 4 + n) // size(j), j=(start % 4 + n) % size(j)",
    "1, j=i",
    "{a}, i=size(i) - 1 - i",
    "{a} + 1, i=i // 3, j=(j + 1) % size(j), where={b} > 0",
    "{a}.at(i=place % size(i), outside=0) + v, i=place % size(i)",
    "v - max(v, over=j, empty=0), i=place % size(i)",
    "max({a}, over=i, empty=0), i=argmax({b}, over=i, empty=0)",
)
VALUES = (
    "{a} + {b}",
    "{a} * 2",
    "{a}",
    "where({a} > {b}, {b}, 1)",
    "{a} - max({a}, over=j, empty=0)",
    "{a} + min({b}, over=i, empty=0)",
    "{a} - max(max({a}, over=j, empty=0) + {b}, over=j, empty=0)",
    "{a} + max({b}, over=(i, j), empty=0)",
    "{a} + sum(v, over=n)",
    "max({a} + other % 3, over=n, empty=0)",
    "{a}.at(j=j - 1, outside=0)",
    "{a}.at(i=size(i) - 1 - i) + {b}",
    "scan(max, {a}, over=j) + {b}",
    "sort({a}, over=j)",
    "{a} + sum(v, over=n, into=i, at=place % size(i))",
    "{a} + sum(v, over=n, where=(each.at(n=0, outside=0) <= n) & (n < i))",
    "{a} - max({a}, over=j, where=j <= i, empty=0)",
    "{a}.at(j=j // 2) + {b}",
)
SUMMARIES = {
    "max({a} - {b}, over=j, empty=0)": "T[i]",
    "min({a}, over=i, empty=0)": "T[j]",
    "{a}.at(i=place % size(i), outside=0) - {b}.at(i=other % size(i), outside=0)": "T[n, j]",
    "{a} - {b}": "float64[j, i]",
}


@st.composite
def update_specs(draw):
    def pick(options):
        return draw(st.sampled_from(list(options)))

    names, compute = ["x", "w"], {}

    def filled(text):
        return text.format(a=pick(names[::-1]), b=pick(names))

    for number in range(draw(st.integers(1, 4))):
        compute[f"t{number}"] = filled(f"{{b}}.put({pick(PUTS)})" if draw(st.booleans()) else pick(VALUES))
        names.append(f"t{number}")
    outputs = {names[-1]: pick([{"type": "T[i, j]", "updates": "x"}] * 3 + ["T[i, j]"])}
    if len(names) > 3 and draw(st.booleans()):
        outputs[pick(names[2:-1])] = pick([{"type": "T[i, j]", "updates": "w"}] * 2 + ["T[i, j]"])
    if draw(st.booleans()):
        summary = pick(SUMMARIES)
        compute["summary"], outputs["summary"] = filled(summary), SUMMARIES[summary]
    inputs = {"x": "T[i, j]", "w": "T[i, j]", "v": "T[n, j]", "place": "I[n]", "other": "int16[n]"}
    inputs |= {"each": "int32[i, n]", "keep": "bool[n]", "start": "I[]"}
    return {
        "types": {"T": ["float32", "bfloat16", "int8", "int64"], "I": ["int64", "uint8", "int32"]},
        "inputs": inputs,
        "outputs": outputs,
        "compute": compute,
    }
