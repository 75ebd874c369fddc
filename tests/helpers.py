import numpy as np

import kgen

STOCK = dir(kgen.ops)


def formula(expression, result, **inputs):
    """An op with one output `y`. Other keywords are inputs, or the spec's own tables."""
    tables = {key: inputs.pop(key) for key in list(inputs) if not isinstance(inputs[key], str)}
    return kgen.define("formula", inputs=inputs, outputs={"y": result}, compute={"y": expression}, **tables)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.array(actual.tolist()), expected)
