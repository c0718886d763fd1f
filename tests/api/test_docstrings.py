"""Holds the docstring of every public function, class and method against its signature and its source."""

import ast
import dataclasses
import doctest
import inspect
import re
import textwrap

import pytest

import spanledger

MODULES = (spanledger, spanledger.asgi, spanledger.instrumentors, spanledger.types)
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
CLASSES = {name: thing for name, thing in PUBLIC.items() if inspect.isclass(thing)}


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "spanledger"


def public_members(kind):
    """Yield each public method and property that spanledger defines for a class, inherited ones too."""
    for name in dir(kind):
        if name.startswith("_") and name != "__call__":
            continue
        member = getattr(kind, name)
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if inspect.isfunction(function) and is_ours(function):
            yield function, isinstance(member, property)


def public_functions(*, properties):
    """Return each public function and method once, by its qualified name."""
    found = [thing for thing in PUBLIC.values() if inspect.isfunction(thing)]
    for kind in CLASSES.values():
        found += [function for function, is_property in public_members(kind) if properties or not is_property]
    return {function.__qualname__: function for function in found}


def each(things):
    return pytest.mark.parametrize("thing", things.values(), ids=things.keys())


def section(thing, *titles):
    """Return the text under these headings of a docstring, without its indentation."""
    pattern = rf"^(?:{'|'.join(titles)}):\n((?:(?:    .*)?(?:\n|$))+)"
    return textwrap.dedent("".join(re.findall(pattern, inspect.cleandoc(thing.__doc__ or ""), re.M)))


def entries(thing, *titles):
    """Return the names that have a description under these headings."""
    return set(re.findall(r"^\*{0,2}(\w+): \S", section(thing, *titles), re.M))


def arguments(function):
    """Return the names of a function's arguments. A bare `*args` or `**kwargs` names nothing to describe."""
    return set(inspect.signature(function).parameters) - {"self", "cls", "args", "kwargs"}


def raised_by(function):
    """Return the names of the exception classes in a function's own `raise` statements."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = [node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call)]
    return {ast.unparse(call.func) for call in calls}


@each(PUBLIC | public_functions(properties=True))
def test_it_has_a_docstring_that_opens_with_a_sentence(thing):
    summary = inspect.cleandoc(thing.__doc__ or "").partition("\n\n")[0]
    assert re.fullmatch(r"[A-Z`].*\.", summary, re.S)


@each(PUBLIC)
def test_its_source_can_be_shown(thing):
    assert re.search(rf"^(class|def) {thing.__name__}\b", inspect.getsource(thing), re.M)


@each(public_functions(properties=False))
def test_a_function_describes_each_argument_and_no_other(thing):
    assert entries(thing, "Args") - {"args", "kwargs"} == arguments(thing)


@each(public_functions(properties=False))
def test_a_function_says_what_it_returns(thing):
    returns_a_value = inspect.signature(thing).return_annotation not in (None, "None")
    summary_says_it = (thing.__doc__ or "").startswith("Return ")
    assert not returns_a_value or summary_says_it or section(thing, "Returns").strip()


@each(public_functions(properties=False))
def test_a_function_lists_what_it_raises(thing):
    assert raised_by(thing) <= entries(thing, "Raises")


@each(CLASSES)
def test_a_class_describes_each_argument_or_field_and_no_other(thing):
    described = entries(thing, "Args", "Attributes")
    if not dataclasses.is_dataclass(thing):
        assert described == arguments(thing.__init__)
        return

    inherited = set()
    for base in thing.__mro__[1:]:
        inherited |= entries(base, "Args", "Attributes")
    fields = {field.name for field in dataclasses.fields(thing) if not field.name.startswith("_")}
    assert fields <= described | inherited
    assert described <= fields | set(dir(thing))


@each(CLASSES)
def test_a_class_lists_what_its_constructor_raises(thing):
    constructor = vars(thing).get("__post_init__" if dataclasses.is_dataclass(thing) else "__init__")
    if constructor is not None:
        assert raised_by(constructor) <= entries(thing, "Raises")


@each(CLASSES)
def test_an_unknown_argument_gets_an_error_that_names_the_class(thing):
    with pytest.raises(TypeError, match=rf"(?<!\w){thing.__name__}\b"):
        thing(no_such_argument=1)


@each(PUBLIC | public_functions(properties=False))
def test_an_example_is_valid_python(thing):
    example = section(thing, "Example")
    if ">>>" in example:
        code = doctest.script_from_examples(example)
    else:
        _, _, code = example.rpartition("::\n")  # A sentence that ends in "::" may introduce the code.
    ast.parse(textwrap.dedent(code))
