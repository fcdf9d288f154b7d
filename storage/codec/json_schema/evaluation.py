"""Evaluates a JSON Schema, of draft 4 to 2020-12, with bounded work.

The `jsonschema` library backtracks in patterns, and takes exponential time on recursive unions. Here each
reference is evaluated once for each part of the value, and every step is counted. Keywords are generators
that yield the visits they need to one loop, so a verdict never depends on the depth of the caller's stack.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forerun.storage.codec.json_schema.assertions import BOUNDS, Fault, Identities, kind_of
from forerun.storage.codec.json_schema.patterns import Pattern
from forerun.storage.codec.json_schema.wording import FAULTS_SHOWN

STEPS = 4_000_000
_PATTERN_STEPS_A_STEP = 500
_ANCHORS_THAT_MOVE = (b'"$dynamicAnchor"', b'"$recursiveAnchor"')


class Unfinished(Exception):
    """The evaluation has no verdict. The message says why."""


@dataclass
class Document:
    """A parsed schema."""

    source: bytes
    root: Any
    draft: Any  # a `referencing.Specification`
    keywords: frozenset[str]  # those that its draft has
    branches_may_overlap: bool = False  # whether `oneOf` is to be read as `anyOf`

    @cached_property
    def resolver(self) -> Any:
        """It finds what is inside the schema, and fetches nothing."""
        from referencing import Registry

        resource = self.draft.create_resource(self.root)
        uri = resource.id() or ""
        return Registry().with_resource(uri, resource).crawl().resolver(uri)


class Visit:
    """One schema, applied to one part of the value."""

    __slots__ = ("evaluated", "faults", "resolver", "schema", "value", "wanted")

    def __init__(self, schema: Any, value: Any, resolver: Any, wanted: int) -> None:
        self.schema = schema
        self.value = value
        self.resolver = resolver
        self.wanted = wanted  # how many faults to find before stopping
        self.faults: list[Fault] = []
        self.evaluated: set[str | int] = set()  # the keys or indexes that some subschema has covered

    @property
    def is_settled(self) -> bool:
        return len(self.faults) >= self.wanted

    def fail(self, wording: str, *terms: object) -> None:
        self.faults.append(Fault(wording, terms))


Steps = Generator[Visit, None, None]


class Evaluation:
    """Checks values against one schema, within a bounded amount of work."""

    def __init__(
        self,
        document: Document,
        pattern_of: Callable[[str], Pattern],
        thorough: bool = False,
        only_fitting: bool = False,
    ) -> None:
        """With `thorough`, it goes on past faults, and notes each part that meets an `anyOf` in `choices`.

        With `only_fitting`, it drops what it has noted inside a branch that the value fails.
        """
        self.choices: list[tuple[object, list[Any]]] = []
        self._document = document
        self._pattern_of = pattern_of
        self._thorough, self._only_fitting = thorough, only_fitting
        self._steps_left = STEPS
        self._identities = Identities()
        self._enums: dict[int, set[int]] = {}
        self._plans: dict[tuple[int, str], list[tuple[str, Any, Any]]] = {}
        # Where a reference's target depends on the way to it, nothing about it can be remembered.
        self._static = not any(anchor in document.source for anchor in _ANCHORS_THAT_MOVE)
        self._needs_every_branch = b'"unevaluated' in document.source
        self._targets: dict[tuple[int, str], Any] = {}
        self._referred: dict[tuple[int, int, int], Visit] = {}
        self._following: set[tuple[int, int]] = set()

    def faults(self, value: Any) -> list[Fault]:
        document = self._document
        root = Visit(document.root, value, document.resolver, STEPS if self._thorough else FAULTS_SHOWN)
        stack = [self._apply(root)]
        while stack:
            if (visit := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self._apply(visit))
        return root.faults

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise Unfinished(f"checking it takes more than the limit of {STEPS:,} steps")

    def _apply(self, visit: Visit) -> Steps:
        schema = visit.schema
        if isinstance(schema, bool):
            self._spend(1)
            if not schema:
                visit.fail("{} is not allowed here", visit.value)
            return
        key = id(schema), kind_of(visit.value)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(schema, key[1])
        self._spend(1 + len(plan) // 2)
        for keyword, term, handler in plan:
            if steps := handler(self, visit, keyword, term):
                yield from steps
            if visit.is_settled:
                return

    def _plan(self, schema: dict[str, Any], kind: str) -> list[tuple[str, Any, Any]]:
        """The schema's keywords that bear on this kind of value, in the order of `_KEYWORDS`."""
        known = self._document.keywords
        if "$ref" in schema and "dependentSchemas" not in known:  # before 2019, it hides its siblings
            known = frozenset({"$ref"})
        return [
            (keyword, schema[keyword], handler)
            for keyword, (applies_to, handler) in _KEYWORDS.items()
            if keyword in schema and keyword in known and applies_to in ("", kind)
        ]

    # Ways to apply a subschema.

    def _visit(self, outer: Visit, schema: Any, value: Any, wanted: int) -> Visit:
        resolver = outer.resolver
        if isinstance(schema, dict) and ("$id" in schema or "id" in schema):
            resolver = resolver.in_subresource(self._document.draft.create_resource(schema))
        return Visit(schema, value, resolver, outer.wanted if self._thorough else wanted)

    def _fits(self, outer: Visit, schema: Any, value: Any) -> Generator[Visit, None, bool]:
        yield (inner := self._visit(outer, schema, value, wanted=1))
        return not inner.faults

    def _try(self, outer: Visit, schema: Any) -> Generator[Visit, None, bool]:
        """Applies a subschema that the value may fail."""
        noted = len(self.choices)
        yield (inner := self._visit(outer, schema, outer.value, wanted=1))
        if not inner.faults:
            self._adopt(outer, inner)
        elif self._only_fitting:
            del self.choices[noted:]
        return not inner.faults

    def _require(self, outer: Visit, schema: Any) -> Steps:
        yield (inner := self._visit(outer, schema, outer.value, outer.wanted))
        self._adopt(outer, inner)

    def _adopt(self, outer: Visit, inner: Visit) -> None:
        self._spend(len(inner.evaluated) // 16)
        outer.faults += inner.faults[:FAULTS_SHOWN]
        outer.evaluated |= inner.evaluated

    def _require_of_parts(self, outer: Visit, parts: Iterable[tuple[str | int, Any]]) -> Steps:
        for key, schema in parts:
            yield (inner := self._visit(outer, schema, outer.value[key], outer.wanted))
            outer.evaluated.add(key)
            if inner.faults:
                outer.faults += [
                    each._replace(path=(key, *each.path)) for each in inner.faults[:FAULTS_SHOWN]
                ]
                if outer.is_settled:
                    return

    def _matches(self, source: str, text: str) -> bool:
        pattern = self._pattern_of(source)
        self._spend(1 + len(text) * pattern.weight // _PATTERN_STEPS_A_STEP)
        return pattern.is_found_in(text)

    # Keywords for any value.

    def _type(self, visit: Visit, keyword: str, term: Any) -> None:
        value, names = visit.value, [term] if isinstance(term, str) else term
        if (kind := kind_of(value)) in names:
            return
        # In draft 4, which has no `const`, 1.0 is no integer.
        is_whole = kind == "number" and (
            isinstance(value, int) or ("const" in self._document.keywords and value.is_integer())
        )
        if not (is_whole and "integer" in names):
            visit.fail("{} is not of type {}", value, term)

    def _const(self, visit: Visit, keyword: str, term: Any) -> None:
        if self._identities.of(visit.value) != self._identities.of(term):
            visit.fail("{} was expected", term)

    def _enum(self, visit: Visit, keyword: str, term: Any) -> None:
        if id(term) not in self._enums:
            self._enums[id(term)] = set(map(self._identities.of, term))
        if self._identities.of(visit.value) not in self._enums[id(term)]:
            visit.fail("{} is not one of {}", visit.value, term)

    def _bound(self, visit: Visit, keyword: str, term: Any) -> None:
        if visit.schema.get(exclusive := f"exclusive{keyword.title()}") is True:  # draft 4's spelling
            keyword = exclusive
        if not BOUNDS[keyword].holds(visit.value, term):
            visit.fail(BOUNDS[keyword].wording, visit.value, term)

    def _pattern(self, visit: Visit, keyword: str, term: Any) -> None:
        if not self._matches(term, visit.value):
            visit.fail("{} does not match {}", visit.value, term)

    def _reference(self, visit: Visit, keyword: str, term: Any) -> Steps:
        target = self._target(visit, keyword, term)
        place = id(target.contents), id(visit.value)
        if (inner := self._referred.get((*place, visit.wanted))) is None:
            if place in self._following:
                raise Unfinished("a part of the schema refers to itself without end")
            self._following.add(place)
            yield (inner := Visit(target.contents, visit.value, target.resolver, visit.wanted))
            self._following.remove(place)
            if self._static and not self._only_fitting:  # One that is remembered notes no choices again.
                self._referred[*place, visit.wanted] = inner
        self._spend(2)  # for the memory that it takes
        self._adopt(visit, inner)

    def _target(self, visit: Visit, keyword: str, term: str) -> Any:
        from referencing.jsonschema import lookup_recursive_ref

        key = id(visit.schema), keyword
        if not self._static or key not in self._targets:
            self._spend(10)
            is_recursive = keyword == "$recursiveRef"
            self._targets[key] = (
                lookup_recursive_ref(visit.resolver) if is_recursive else visit.resolver.lookup(term)
            )
        return self._targets[key]

    def _all_of(self, visit: Visit, keyword: str, term: Any) -> Steps:
        for schema in term:
            if not visit.is_settled:
                yield from self._require(visit, schema)

    def _any_or_one_of(self, visit: Visit, keyword: str, term: Any) -> Steps:
        if self._thorough and keyword == "anyOf":
            self.choices.append((visit.value, term))
        fitting, one_is_enough = 0, keyword == "anyOf" or self._document.branches_may_overlap
        for schema in term:
            fitting += yield from self._try(visit, schema)
            if fitting and one_is_enough and not self._needs_every_branch:
                return
        if not fitting:
            visit.fail("{} is not valid under any of the given schemas", visit.value)
        elif fitting > 1 and not one_is_enough:
            visit.fail("{} is valid under more than one of the given schemas", visit.value)

    def _not(self, visit: Visit, keyword: str, term: Any) -> Steps:
        if (yield from self._fits(visit, term, visit.value)):
            visit.fail("{} must not be valid under {}", visit.value, term)

    def _if(self, visit: Visit, keyword: str, term: Any) -> Steps:
        branch = "then" if (yield from self._try(visit, term)) else "else"
        yield from self._require(visit, visit.schema.get(branch, True))

    def _unevaluated(self, visit: Visit, keyword: str, term: Any) -> Steps:
        keys = visit.value if isinstance(visit.value, dict) else range(len(visit.value))
        self._spend(len(keys) // 16)
        return self._require_of_parts(visit, ((key, term) for key in keys if key not in visit.evaluated))

    # Keywords for arrays.

    def _items(self, visit: Visit, keyword: str, term: Any) -> Steps:
        length, schema = len(visit.value), visit.schema
        if isinstance(term, list):
            return self._require_of_parts(visit, zip(range(length), term, strict=False))
        if keyword == "additionalItems":
            start = len(schema["items"]) if isinstance(schema.get("items"), list) else length
        else:
            start = len(schema.get("prefixItems", ())) if "prefixItems" in self._document.keywords else 0
        return self._require_of_parts(visit, ((index, term) for index in range(start, length)))

    def _contains(self, visit: Visit, keyword: str, term: Any) -> Steps:
        known, found = self._document.keywords, []
        for index, item in enumerate(visit.value):
            if (yield from self._fits(visit, term, item)):
                found.append(index)
        if "prefixItems" in known:  # since 2020, these count as evaluated
            visit.evaluated.update(found)
        counts = visit.schema if "dependentSchemas" in known else {}
        if len(found) < (least := counts.get("minContains", 1)):
            visit.fail("{} has fewer than {} items that are valid under {}", visit.value, least, term)
        elif len(found) > (most := counts.get("maxContains", len(found))):
            visit.fail("{} has more than {} items that are valid under {}", visit.value, most, term)

    def _unique_items(self, visit: Visit, keyword: str, term: Any) -> None:
        self._spend(len(visit.value) // 4)
        if term and len(set(map(self._identities.of, visit.value))) < len(visit.value):
            visit.fail("{} has non-unique elements", visit.value)

    # Keywords for objects.

    def _required(self, visit: Visit, keyword: str, term: Any) -> None:
        self._spend(len(term) // 4)
        for name in [name for name in term if name not in visit.value][: visit.wanted]:
            visit.fail("{} is a required property", name)

    def _properties(self, visit: Visit, keyword: str, term: Any) -> Steps:
        self._spend(len(term) // 16)
        return self._require_of_parts(visit, (each for each in term.items() if each[0] in visit.value))

    def _pattern_properties(self, visit: Visit, keyword: str, term: Any) -> Steps:
        parts = ((key, term[source]) for source in term for key in visit.value if self._matches(source, key))
        return self._require_of_parts(visit, parts)

    def _additional_properties(self, visit: Visit, keyword: str, term: Any) -> Steps:
        named, sources = visit.schema.get("properties", ()), visit.schema.get("patternProperties", ())
        self._spend(len(visit.value) // 16)
        others = (
            key
            for key in visit.value
            if key not in named and not any(self._matches(source, key) for source in sources)
        )
        return self._require_of_parts(visit, ((key, term) for key in others))

    def _property_names(self, visit: Visit, keyword: str, term: Any) -> Steps:
        for key in visit.value:
            if not visit.is_settled:
                yield (inner := self._visit(visit, term, key, wanted=1))
                visit.faults += inner.faults

    def _dependencies(self, visit: Visit, keyword: str, term: Any) -> Steps:
        self._spend(len(term) // 16)
        for name, needed in term.items():
            if name in visit.value and not visit.is_settled:
                if isinstance(needed, list):
                    self._required(visit, keyword, needed)
                else:
                    yield from self._require(visit, needed)


# Each keyword's kind of value, if it has one, and its handler. Cheap ones come first, since one fault rules
# out a branch. The `unevaluated` ones come last, since they depend on the rest.
_KEYWORDS: dict[str, tuple[str, Callable[[Evaluation, Visit, str, Any], Steps | None]]] = {
    "type": ("", Evaluation._type),
    "const": ("", Evaluation._const),
    "enum": ("", Evaluation._enum),
    **{keyword: (bound.kind, Evaluation._bound) for keyword, bound in BOUNDS.items()},
    "pattern": ("string", Evaluation._pattern),
    "required": ("object", Evaluation._required),
    "properties": ("object", Evaluation._properties),
    "patternProperties": ("object", Evaluation._pattern_properties),
    "additionalProperties": ("object", Evaluation._additional_properties),
    "propertyNames": ("object", Evaluation._property_names),
    **dict.fromkeys(
        ("dependencies", "dependentRequired", "dependentSchemas"), ("object", Evaluation._dependencies)
    ),
    **dict.fromkeys(("prefixItems", "items", "additionalItems"), ("array", Evaluation._items)),
    "contains": ("array", Evaluation._contains),
    "uniqueItems": ("array", Evaluation._unique_items),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), ("", Evaluation._reference)),
    "allOf": ("", Evaluation._all_of),
    **dict.fromkeys(("anyOf", "oneOf"), ("", Evaluation._any_or_one_of)),
    "not": ("", Evaluation._not),
    "if": ("", Evaluation._if),
    "unevaluatedItems": ("array", Evaluation._unevaluated),
    "unevaluatedProperties": ("object", Evaluation._unevaluated),
}
