"""Random sums of several factors, and other spellings of any spec."""

import ast
from functools import reduce

from hypothesis import strategies as st

from kgen.verify.choices import Choices

_AFTER = [
    "{}",
    "{}",
    "relu({} + 1)",
    "max({}, over=j, empty=0)",
    "sum(square({}), over=i)",
    "logsumexp({}, over=j)",
]
_MASKS = ["k % 3 != 1", "k <= i", "i != j", "k < count", "u > 0", "j + k > 2"]


@st.composite
def contraction_specs(draw):
    """A sum or a mean of one or two products, with scales, divisors, masks and chains."""
    choose = Choices.varied(draw)
    types = choose.pick([["bfloat16", "float16", "float32"], "floats", ["int8", "uint8"]])
    axes = {"a": "ik", "b": "jk", "c": "ik", "d": "jk", "e": "jl", "f": "lk", "g": "k", "u": "i", "v": "j"}
    extras = [
        "g",
        "u",
        "v",
        choose.pick(["0.5", "gain", "3"]),
        "c",
        "(g > 0)",
        "(c > a)",
        "abs(g)",
        "T(c + 1)",
        "(c - max(c, over=k, empty=0))",
        "mean(d, over=k)",
        "(u + g - max(u + g, over=k, empty=0))",
    ]
    chain, over = choose.chance(0.25), "k"
    terms = []
    for pair in (["a", "b"], ["c", "d"])[: choose.pick([1, 1, 1, 2])]:
        factors = ["a", "f", "e"] if chain else pair
        terms.append(" * ".join(factors + choose.sample(extras, choose.pick([0, 1, 1, 2, 3]))))
        over = "(k, l)" if chain else over
    value = choose.pick([" + ", " - "]).join(terms)
    value = (
        f"({value}) / {choose.pick(['gain', '(abs(u) + 1)', '(abs(g) + 1)'])}"
        if choose.chance(0.2)
        else value
    )
    mask = f", where={choose.pick(_MASKS)}" if choose.chance(0.3) else ""
    total = f"{choose.pick(['sum', 'sum', 'mean'])}({value}, over={over}{mask})"
    after = choose.pick(_AFTER)
    kept = [axis for axis in "ij" if f"over={axis}" not in after]
    used = {node.id for node in ast.walk(ast.parse(total)) if isinstance(node, ast.Name)}
    return {
        "types": {"T": types},
        "inputs": {
            name: f"T[{', '.join(choose.sample(own, 2))}]" for name, own in axes.items() if name in used
        },
        "params": {"count": 5, "gain": 0.75},
        "outputs": {"y": f"{choose.pick(['float32', 'float32', 'float16', 'float64'])}[{', '.join(kept)}]"},
        "compute": {"y": after.format(total)},
    }


def respelt(choose, keys, brackets=False):
    """The same spec with operands swapped, parts named or made functions, and masks moved.

    With `brackets`, each run of multiplications is shuffled too, which is exact only within a matrix product.
    """
    speller = _Speller(choose, brackets)
    for name, text in keys["compute"].items():
        speller.compute[name] = ast.unparse(speller.visit(ast.parse(text, mode="eval").body))
    return keys | {"compute": speller.compute, "functions": keys.get("functions", {}) | speller.functions}


def _call(name, *args):
    return ast.Call(ast.Name(name), list(args), [])


def _factors(tree):
    is_product = isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Mult)
    return [*_factors(tree.left), *_factors(tree.right)] if is_product else [tree]


class _Speller(ast.NodeTransformer):
    def __init__(self, choose, brackets):
        self.choose, self.brackets, self.compute, self.functions = choose, brackets, {}, {}

    def visit_BinOp(self, tree):
        choose = self.choose
        if self.brackets and len(factors := _factors(tree)) > 2:
            factors = [self.visit(factor) for factor in choose.sample(factors, len(factors))]
            cut = choose.pick(range(1, len(factors)))
            halves = (
                reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), part)
                for part in (factors[:cut], factors[cut:])
            )
            return self.named(ast.BinOp(next(halves), ast.Mult(), next(halves)))
        self.generic_visit(tree)
        if isinstance(tree.op, ast.Add | ast.Mult | ast.BitAnd | ast.BitOr | ast.BitXor) and choose.chance(
            0.5
        ):
            tree.left, tree.right = tree.right, tree.left
        if choose.chance(0.2):
            name = f"function{len(self.functions)}"
            self.functions[name] = (
                f"lambda p, q: {ast.unparse(ast.BinOp(ast.Name('p'), tree.op, ast.Name('q')))}"
            )
            return _call(name, tree.left, tree.right)
        return self.named(tree)

    def visit_Compare(self, tree):
        self.generic_visit(tree)
        mirrored = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}
        (op,) = map(type, tree.ops)
        if self.choose.chance(0.5):
            return ast.Compare(tree.comparators[0], [mirrored.get(op, op)()], [tree.left])
        return self.named(tree)

    def visit_Call(self, tree):
        self.generic_visit(tree)
        name, keywords = getattr(tree.func, "id", None), {k.arg: k for k in tree.keywords}
        if name == "where" and self.choose.chance(0.5):
            return ast.IfExp(ast.UnaryOp(ast.Not(), tree.args[0]), tree.args[2], tree.args[1])
        if name == "sum" and "where" in keywords and self.choose.chance(0.5):
            tree.keywords.remove(keywords["where"])
            tree.args = [_call("where", keywords["where"].value, tree.args[0], ast.Constant(0))]
        if (
            "over" in keywords
            and name in ("sum", "mean", "max")
            and isinstance(keywords["over"].value, ast.Tuple)
        ):
            keywords["over"].value.elts.reverse()
        return self.named(tree)

    def named(self, tree):
        if not self.choose.chance(0.2):
            return tree
        name = f"part{len(self.compute)}"
        self.compute[name] = ast.unparse(tree)
        return ast.Name(name)
