"""What programs and scripts can rely on, as sets of sentences. It describes whichever version is imported."""

import inspect
import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout

import ray_ckpt_bridge

Parameter = inspect.Parameter


def members(name, thing):
    """The public attributes of a class or an object, with the parameters of those that can be called."""
    for member in (member for member in dir(thing) if not member.startswith("_")):
        found = inspect.getattr_static(thing, member)
        is_method = inspect.isfunction(found) or isinstance(found, classmethod | staticmethod)
        yield f"{name}.{member} is {'a method' if is_method else 'an attribute'}"
        if is_method:
            yield from parameters(f"{name}.{member}", getattr(thing, member))


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{name}() takes any {parameter.kind.description} argument"
            continue
        if parameter.kind != Parameter.KEYWORD_ONLY:
            yield f"{name}() takes {parameter.name} at place {place}"
        if parameter.kind != Parameter.POSITIONAL_ONLY:
            yield f"{name}() takes {parameter.name} by keyword"
        if parameter.default is Parameter.empty:
            yield f"{name}() requires {parameter.name}"
        elif callable(parameter.default):
            yield f"{name}() has a default for {parameter.name}"
        else:
            yield f"{name}() has the default {parameter.name}={parameter.default!r}"


def of_python(results):
    """`results` are objects that the package hands out, by the name to describe them under."""
    for name in ray_ckpt_bridge.__all__:
        thing = getattr(ray_ckpt_bridge, name)
        yield f"{name} is exported"
        if inspect.isclass(thing):
            yield from (f"{name} extends {base.__name__}" for base in thing.__mro__[1:])
            yield from members(name, thing)
        if not (inspect.isclass(thing) and issubclass(thing, BaseException)):
            yield from parameters(name, thing)
    for name, thing in results.items():
        yield from members(name, thing)


def results_of(uri):
    store = ray_ckpt_bridge.CheckpointStore(uri)
    return {"store": store, "checkpoint": store.latest()}


def documented(facts, docs):
    """Those whose member and parameter appear in the code of the docs."""
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`\n]+`", docs))
    words = set(re.findall(r"\w+", code))

    def is_shown(fact):
        owner, _, name = fact.split()[0].removesuffix("()").rpartition(".")
        if not owner:
            return name in words
        if fact.endswith(" is an attribute"):  # the docs list a checkpoint's bare, as they do a class's options
            is_listed = owner in ("checkpoint", "StoredCheckpoint") or name.isupper()
            return name in words if is_listed else f"{owner}.{name}" in code
        signatures = " ".join(re.findall(rf"\b{name}\([^)]*\)", code))
        parameter = re.search(r"(?:default for|the default|takes) (\w+)", fact)
        return bool(signatures) and (not parameter or parameter[1] in re.findall(r"\w+", signatures))

    return [fact for fact in facts if is_shown(fact)]


class BrokenOutput(io.StringIO):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def write(self, text):
        raise self.error


def call(main, arguments, out=None):
    with redirect_stdout(out or io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        try:
            main(arguments)
        except SystemExit as stopped:
            return int(stopped.code), printed.getvalue()


def commands(main):
    return re.findall(r"(?m)^  (\w+)  ", call(main, ["--help"])[1].partition("Commands:")[2])


def of_help(main):
    for command in ([], *([name] for name in commands(main))):
        name, text = " ".join(["ray-ckpt", *command]), call(main, [*command, "--help"])[1]
        yield f"{name} is a command"
        for flags, value in re.findall(r"(?m)^  (-[\w-]+(?:, -[\w-]+)*)( \S)?", text.partition("Options:")[2]):
            yield from (f"{name} takes {flag}{' with a value' if value else ''}" for flag in flags.split(", "))


def keys(path, value):
    yield f"{path} is printed"
    if value is not None:
        yield f"{path} is a {type(value).__name__}"
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{path}[]", inner)


def local_folders(parent):
    folders = {name: parent / name for name in ("EMPTY", "WEIGHTS", "OTHER", "IN_THE_WAY")}
    folders["IN_THE_WAY"].mkdir()
    (folders["IN_THE_WAY"] / "model.safetensors").write_text("mine")
    return {name: str(folder) for name, folder in folders.items()}


def of_calls(main, lines, places):
    """Each line's exit code and JSON. A word of a line that is a key of `places` stands for its value."""
    for line in lines:
        code, printed = call(main, [*(places.get(word, word) for word in line.split()), "--json"])
        yield f"`{line}` exits with {code}"
        if printed:
            yield from keys(f"`{line}`: JSON", json.loads(printed))
    for error in (KeyboardInterrupt, RuntimeError):
        code, _ = call(main, ["ls", places["RUN"], "--json"], BrokenOutput(error))
        yield f"{error.__name__} exits with {code}"


def assert_kept(released, current):
    """Whatever was offered remains, and what could be called requires nothing new."""
    released, current = set(released), set(current)
    called = {fact.split()[0].removesuffix("()") for fact in released}
    lost = [f"No longer: {fact}" for fact in released - current if "() requires " not in fact]
    asked = [fact for fact in current - released if "() requires " in fact and fact.partition("()")[0] in called]
    assert not lost + asked, "\n".join(sorted(lost + asked))
