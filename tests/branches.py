"""Notes which way each condition in the templates goes."""

from contextlib import contextmanager
from unittest import mock

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from kgen.emit import render
from kgen.resources import TEMPLATES
from kgen.verify.coverage import PATHS


class _Marker(NodeTransformer):
    """Passes each condition through a filter that notes which way it went."""

    def __init__(self, name, branches):
        self.name, self.branches = name, branches

    def visit_If(self, node):
        self.generic_visit(node)
        place = f"{self.name}:{node.lineno} condition"
        label = f"{place} {sum(other.startswith(place) for other in self.branches)}"
        self.branches.append(label)
        node.test = nodes.Filter(node.test, "note", [nodes.Const(label)], [], None, None, lineno=node.lineno)
        return node

    visit_CondExpr = visit_If


@contextmanager
def watching():
    """Gives every variant and side of a branch, and a function that says which a named call reaches."""
    branches, seen, plain = [], set(), render.environment()

    class Marking(jinja2.Environment):
        def _parse(self, source, name, filename):
            return _Marker(name, branches).visit(super()._parse(source, name, filename)).set_environment(self)

    def note(value, label):
        seen.add(f"{label} is {bool(value)}")
        return value

    def reached(call):
        seen.clear()
        render.render.cache_clear()
        call.source()
        return seen | call.paths()

    marking = plain.overlay(cache_size=-1, optimized=False, bytecode_cache=None)
    marking.__class__ = Marking
    marking.filters = {**plain.filters, "note": note}
    for path in TEMPLATES.glob("*.j2"):
        marking.get_template(path.name)
    with mock.patch.object(render, "environment", lambda: marking):
        yield {*PATHS, *(f"{label} is {way}" for label in branches for way in (True, False))}, reached
