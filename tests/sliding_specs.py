"""Convolutions whose windows slide over a tile in shared memory, for the tests that name their calls."""

from tests.helpers import formula

_FLOATS = {"T": ["float16", "bfloat16", "float32"]}

SLIDING = {
    "planes": formula("sum(x.at(h=h + r - 1, w=w + s - 1, outside=0) * k, over=(c, r, s))", "T[n, o, h, w]", x="T[n, c, h, w]", k="T[o, c, r, s]", types=_FLOATS),
    "narrow_groups": formula("relu(sum(x.at(h=h + r - 1, w=w + s - 1, outside=0) * k, over=(c, r, s)) + bias)", "T[n, h, w, (g, o)]", x="T[n, h, w, (g, c)]", k="T[g, o, r, s, c]", bias="T[(g, o)]", types=_FLOATS),
    "strided_signal": formula("sum(abs(x).at(w=2 * q - s + 2, outside='reflect') * k, over=(c, s))", "float32[q, o]", x="T[w, c]", k="T[s, c, o]", sizes={"q": "(size(w) + 1) // 2"}, types=_FLOATS),
    "valid_volume": formula("sum(x.at(d=z + t, h=2 * p + r, w=q + 2 * s) * k, over=(c, t, r, s))", "T[o, z, p, q]", x="T[c, d, h, w]", k="T[o, c, t, r, s]", sizes={"z": "size(d) - size(t) + 1", "p": "(size(h) - size(r)) // 2 + 1", "q": "size(w) - 2 * size(s) + 2"}, types=_FLOATS),
    "upsampled": formula("sum(where((p + 1 - r) % 2 == 0, x.at(h=(p + 1 - r) // 2, outside=0), 0) * k, over=(c, r))", "T[n, o, p]", x="T[n, c, h]", k="T[c, o, r]", sizes={"p": "2 * size(h)"}, types=_FLOATS),
}  # fmt: skip
