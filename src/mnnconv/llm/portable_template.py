"""Rewrites a chat template in the part of Jinja that stock's own interpreter gets right.

That interpreter reports nothing. It skips `%`, reads `None` as a variable, ignores most filters and methods, gives a
bool for `a or b`, and takes an attribute only of a name. So each construct is written in a form that means the same
in both. One that has no such form becomes a `raise_exception`, which tells whether a conversation reaches it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jinja2 import nodes

from mnnconv.llm.template import ChatTemplate

_NO_FORM = "stock MNN's Jinja has no"

_START = "\ufdd3"  # a noncharacter
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"})
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "in": "in", "notin": "not in"}
_EQUALS = ("eq", "equalto", "==")
_TESTS = ("defined", "undefined", "none", "boolean", "string", "number", "sequence", "iterable", "true", "false")
_FILTERS = {name: name for name in ("string", "length", "trim", "items", "lower", "upper", "capitalize")}
_FILTERS |= {"count": "length", "title": "capitalize"}
#: The string methods that stock has, with the counts of arguments for which it is right.
_METHODS: dict[str, tuple[int, ...]] = {"startswith": (1,), "endswith": (1,), "split": (1,), "replace": (2,)}
_METHODS |= dict.fromkeys(["strip", "lstrip", "rstrip"], (0, 1))
_LOOP = {"revindex": "(loop.length - loop.index0)", "revindex0": "(loop.length - loop.index)"}
_LOOP |= {name: f"loop.{name}" for name in ("index", "index0", "first", "last", "length")}
_MAX_MODULUS = 8

_JOIN = (
    "{% macro _join(parts, between) %}{% for part in parts %}"
    "{{ '' if loop.first else between }}{{ part }}{% endfor %}{% endmacro %}"
)
# A macro can only give text, so this one leaves its list in a namespace.
_SELECT = (
    "{% set _selected = namespace(kept=[]) %}{% macro _select(entries, key, wanted, keep) %}"
    "{% set _selected.kept = [] %}{% for entry in entries %}{% if (entry[key] == wanted) == keep %}"
    "{% set _selected.kept = _selected.kept + [entry] %}{% endif %}{% endfor %}{% endmacro %}"
)


def portable(template: ChatTemplate, start: str = "", instead: str = "") -> ChatTemplate:
    """It needs no variables. A rendering that begins with `start` begins with `instead`."""
    tree, writer = template.syntax_tree(), _Writer()
    body = writer.statements(tree.body)
    read = {name.name for name in tree.find_all(nodes.Name)}
    known = (f"{{% set {name} = {_literal(value)} %}}" for name, value in template.variables.items() if name in read)
    defaults = (_default(name, "none") for name in ("tools", "documents") if name in read)
    if start:
        swapped = f"replace({_literal(_START + start)}, {_literal(instead)}).replace('{_START}', '')"
        body = f"{{% macro _whole() %}}{body}{{% endmacro %}}{{{{ namespace(v='{_START}' + _whole()).v.{swapped} }}}}"
    return ChatTemplate("".join([*known, *defaults, *writer.helpers, body]))


def _literal(value: object) -> str:
    if isinstance(value, str):
        return f"'{value.translate(_ESCAPES)}'"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int) else _lacks(f"number {value}")


def _lacks(what: object) -> str:
    return f"raise_exception({_literal(f'{_NO_FORM} {what}')})"


def _default(name: str, value: str) -> str:
    return f"{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}"


def _remainder(x: str, modulus: int) -> str:
    """For an `x` that is not negative."""
    choices = (f"{rest} if {x} in range({rest}, {x} + 1, {modulus}) else " for rest in range(1, modulus))
    return f"({''.join(choices)}0)"


class _Writer:
    def __init__(self) -> None:
        self.helpers: dict[str, None] = {}

    def statements(self, body: Iterable[nodes.Node]) -> str:
        return "".join(map(self._statement, body))

    def _statement(self, node: nodes.Node) -> str:
        match node:
            case nodes.Output():
                return "".join(f"{{{{ {self._value(part)} }}}}" for part in node.nodes)
            case nodes.If():
                cases = (f"{self._test(case.test)} %}}{self.statements(case.body)}" for case in (node, *node.elif_))
                otherwise = f"{{% else %}}{self.statements(node.else_)}" if node.else_ else ""
                return "{% if " + "{% elif ".join(cases) + otherwise + "{% endif %}"
            case nodes.For(else_=[], recursive=False):
                targets = node.target.items if isinstance(node.target, nodes.Tuple) else [node.target]
                only = f" if {self._test(node.test)}" if node.test else ""
                head = f"{self._values(targets)} in {self._value(node.iter)}{only}"
                return f"{{% for {head} %}}{self.statements(node.body)}{{% endfor %}}"
            case nodes.Assign(target=nodes.Name() | nodes.NSRef()):
                return f"{{% set {self._value(node.target)} = {self._value(node.node)} %}}"
            case nodes.AssignBlock(target=nodes.Name() | nodes.NSRef(), filter=None):
                macro = f"{{% macro _block() %}}{self.statements(node.body)}{{% endmacro %}}"
                return f"{macro}{{% set {self._value(node.target)} = _block() %}}"
            case nodes.Macro():
                optional = zip(node.args[::-1], node.defaults[::-1], strict=False)
                defaults = "".join(_default(name.name, self._value(value)) for name, value in optional)
                head = f"{node.name}({self._values(node.args)})"
                return f"{{% macro {head} %}}{defaults}{self.statements(node.body)}{{% endmacro %}}"
        return f"{{{{ {_lacks(f'such {type(node).__name__} statement')} }}}}"

    def _values(self, parts: Sequence[nodes.Node]) -> str:
        return ", ".join(map(self._value, parts))

    def _test(self, node: nodes.Node) -> str:
        """Where only its truth matters."""
        if isinstance(node, nodes.And | nodes.Or):
            return f"({self._test(node.left)} {node.operator} {self._test(node.right)})"
        return self._value(node)

    def _owner(self, node: nodes.Node) -> str:
        """In a form that an attribute or an index can follow."""
        text = self._value(node)
        return text if text[0].isalpha() or text[0] == "_" else f"namespace(v={text}).v"

    def _value(self, node: nodes.Node) -> str:
        """A name with what follows it, a literal, or else in parentheses."""
        value = self._value
        match node:
            case nodes.Const(value=constant) | nodes.TemplateData(data=constant):
                return _literal(constant)
            case nodes.Name():
                return node.name
            case nodes.NSRef():
                return f"{node.name}.{node.attr}"
            case nodes.Keyword():
                return f"{node.key}={value(node.value)}"
            case nodes.List() | nodes.Tuple():
                return f"[{self._values(node.items)}]"
            case nodes.Dict():
                return "{ " + ", ".join(f"{value(pair.key)}: {value(pair.value)}" for pair in node.items) + " }"
            case nodes.Getattr(node=nodes.Name(name="loop")):
                return _LOOP.get(node.attr) or _lacks(f"loop.{node.attr}")
            case nodes.Getattr():
                return f"{self._owner(node.node)}.{node.attr}"
            case nodes.Getitem():
                return self._item(self._owner(node.node), node.arg)
            case nodes.Not():
                return f"(not {self._test(node.node)})"
            case nodes.Neg():
                return f"(0 - {value(node.node)})"
            case nodes.And():
                return f"({value(node.right)} if {self._test(node.left)} else {value(node.left)})"
            case nodes.Or():
                return f"({value(node.left)} if {self._test(node.left)} else {value(node.right)})"
            case nodes.Add() | nodes.Sub():
                return f"({value(node.left)} {node.operator} {value(node.right)})"
            case nodes.Mod(right=nodes.Const(value=int(modulus))) if 0 < modulus <= _MAX_MODULUS:
                return _remainder(value(node.left), modulus)
            case nodes.BinExpr():
                return _lacks(f"operator {node.operator}")
            case nodes.Concat():
                return f"({' ~ '.join(map(value, node.nodes))})"
            case nodes.Compare():
                lefts = [node.expr, *(operand.expr for operand in node.ops)]
                pairs = zip(lefts, node.ops, strict=False)
                return f"({' and '.join(f'{value(a)} {_COMPARISONS[b.op]} {value(b.expr)}' for a, b in pairs)})"
            case nodes.CondExpr():
                otherwise = value(node.expr2) if node.expr2 else "''"
                return f"({value(node.expr1)} if {self._test(node.test)} else {otherwise})"
            case nodes.Test():
                return self._is(node)
            case nodes.Filter(node=nodes.Node() as x, dyn_args=None, dyn_kwargs=None):
                return self._filtered(x, node.name, node.args, node.kwargs) or _lacks(f"such filter {node.name}")
            case nodes.Call(dyn_args=None, dyn_kwargs=None):
                return self._call(node)
        return _lacks(f"such {type(node).__name__} expression")

    def _item(self, owner: str, key: nodes.Node) -> str:
        match key:
            case nodes.Const(value=str(name)) if name.isidentifier() and name.isascii() and not hasattr(dict, name):
                return f"{owner}.{name}"  # in brackets, a missing key would be defined
            case nodes.Slice():
                bounds = [key.start, key.stop, key.step] if key.step else [key.start, key.stop]
                sliced = f"{owner}[{':'.join(self._value(bound) if bound else '' for bound in bounds)}]"
                return f"({_lacks('slice of a string')} if {owner} is string else {sliced})"
        return f"{owner}[{self._value(key)}]"

    def _is(self, node: nodes.Test) -> str:
        x = self._value(node.node)
        if node.name in _TESTS:
            return f"({x} is {node.name})"
        if node.name == "mapping":
            return f"({x} is defined and {x} is mapping)"
        if node.name in ("even", "odd"):
            return f"({_remainder(x, 2)} == {int(node.name == 'odd')})"
        return f"({x} == {self._values(node.args)})" if node.name in _EQUALS else _lacks(f"test {node.name}")

    def _call(self, node: nodes.Call) -> str:
        match node.node, node.args, node.kwargs:
            case nodes.Name(name=name), _, _ if name not in ("dict", "cycler", "joiner", "lipsum"):
                return f"{name}({self._values([*node.args, *node.kwargs])})"
            case nodes.Getattr(attr="get", node=owner), [key, *rest], []:
                return self._found(owner, key, self._values(rest) or "none")
            case nodes.Getattr(attr=name, node=owner), args, [] if _has_method(name, args):
                return f"{self._owner(owner)}.{name}({self._values(args)})"
            case nodes.Getattr(attr=name, node=owner), [], [] if name in _FILTERS:
                return f"({self._value(owner)} | {_FILTERS[name]})"
        return _lacks(f"such call of {getattr(node.node, 'attr', getattr(node.node, 'name', 'a value'))}")

    def _found(self, owner: nodes.Node, key: nodes.Node, otherwise: str) -> str:
        mapping, name = self._owner(owner), self._value(key)
        return f"({mapping}[{name}] if {name} in {mapping} else {otherwise})"

    def _filtered(
        self, subject: nodes.Node, name: str, args: Sequence[nodes.Node], keywords: Sequence[nodes.Node]
    ) -> str | None:
        x = self._value(subject)
        match name, args, [getattr(keyword, "key", "") for keyword in keywords]:
            case _, [], [] if name in _FILTERS:
                return f"({x} | {_FILTERS[name]})"
            case ("tojson", [], [] | ["indent"] | ["ensure_ascii"]) | ("map", [], ["attribute"]):
                return f"({x} | {name}({self._values(keywords)}))"
            case "list", [], []:
                return f"({x} | list)"
            case "safe", [], []:
                return x
            case "first" | "last", [], []:
                return f"{self._owner(subject)}[{0 if name == 'first' else -1}]"
            case "default" | "d", [default], []:
                return f"({x} if {x} is defined else {self._value(default)})"
            case "default" | "d", [default, nodes.Const(value=True)], []:
                return f"({x} if {x} else {self._value(default)})"
            case "replace", [_, _], []:
                return f"{self._owner(subject)}.replace({self._values(args)})"
            case "join", [] | [_], []:
                self.helpers[_JOIN] = None
                return f"_join({x}, {self._values(args) or _literal('')})"
            case "selectattr" | "rejectattr", [key, nodes.Const(value=test), wanted], [] if test in _EQUALS:
                self.helpers[_SELECT] = None
                arguments = f"{x}, {self._values([key, wanted])}, {_literal(name == 'selectattr')}"
                return f"([] if _select({arguments}) else _selected.kept)"
        return None


def _has_method(name: str, args: Sequence[nodes.Node]) -> bool:
    return len(args) in _METHODS.get(name, ()) and not any(isinstance(argument, nodes.Tuple) for argument in args)
