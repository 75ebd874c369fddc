"""Fuzzes the compiler itself. `--hypothesis-profile long` runs 2,000 specs of each kind."""

import contextlib

from hypothesis import given, note, reject, settings
from hypothesis import strategies as st

import kgen
from kgen.verify.check import Checker, NoValidCall, check_sequences
from kgen.verify.devices import find_device
from tests.random_axes import axes_specs
from tests.random_scatters import scatter_specs
from tests.random_specs import as_toml, damaged_specs, pair_specs, product_specs, specs
from tests.random_sweeps import sweep_specs
from tests.spellings import contraction_specs


def runs_and_is_right(keys, seed, device):
    note(as_toml(keys))
    op = kgen.loads(as_toml(keys))
    try:
        # A random formula is often ill-conditioned, which is no fault of the compiler's.
        report = Checker(op.spec, find_device(device), most_undecided=1, shrinks=False).run(8, seed)
    except NoValidCall:
        reject()
    assert report.examples == 8


@given(
    specs(varied=True)
    | specs()
    | axes_specs()
    | product_specs()
    | pair_specs()
    | scatter_specs()
    | contraction_specs(),
    st.integers(0, 1000),
)
def test_every_well_typed_spec_runs_and_is_right(keys, seed):
    runs_and_is_right(keys, seed, None)


@settings(max_examples=settings().max_examples // 4)
@given(sweep_specs(), st.integers(0, 1000), st.sampled_from([None, None, "cpu"]))
def test_every_product_that_feeds_a_product_is_right(keys, seed, device):
    runs_and_is_right(keys, seed, device)


@settings(max_examples=settings().max_examples // 8)
@given(specs(varied=True), st.integers(0, 1000))
def test_calls_in_a_row_on_a_well_typed_spec_are_right(keys, seed):
    note(as_toml(keys))
    if not check_sequences(kgen.loads(as_toml(keys)), find_device(None), 1, seed):
        reject()


@settings(max_examples=max(settings().max_examples, 500))
@given(damaged_specs())
def test_a_damaged_spec_raises_only_spec_error(text):
    with contextlib.suppress(kgen.SpecError):
        assert kgen.loads(text).spec.outputs
