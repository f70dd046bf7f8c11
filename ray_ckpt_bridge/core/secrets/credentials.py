"""Tell the credentials among a job's arguments from ordinary values. docs/format.md has the rules."""

import json
import re
from collections.abc import Iterator
from typing import Any

Text = str | bytes
# For each text that holds a credential, what is stored in its place. Every occurrence is replaced.
Replacements = dict[Text, Text | None]

_SERVICE = (
    "anthropic|aws|azure|clearml|comet|dagshub|databricks|discord|gcp|gh|github|gitlab|hf|hub|huggingface|kaggle|mlflow"
    "|neptune|openai|s3|slack|swanlab|telegram|wandb"
)
_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credential|(^|_)(creds|authorization|cookie)"
    rf"|(api|access|(^|_)({_SERVICE}|account|auth|encryption|license|private|signing|subscription))_?key"
    rf"|(auth|access|api|session|bearer|(^|_)({_SERVICE}|bot|refresh|sas|security))_?token|token_({_SERVICE})"
    r")s?(_|\d|$)|^(token|pass)$|_pwd$"
)
_ABOUT_A_CREDENTIAL = re.compile(
    r"_(arn|dir|endpoint|env|file|mode|name|path|profile|provider|region|source|type|ur[il]|user|username|var)$"
)
_MODELS_TOKEN = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|special|start|end|stop|prefix|suffix|placeholder|instance|class|trigger"
    r"|image|video|audio|page|continuation)_token$"
)
_MARKER = re.compile(r"<[^<]*>|\[[^\[]*\]|\{[^{]*\}|^([|@_#*]).*\1$|[^\x00-\x7f]")
_WORDS = re.compile(r"(?=.{,20}$)([A-Za-z][a-z]*(_[a-z]+)*|[A-Z_]+)|.*\s.*", re.DOTALL)
_GENERATED = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z0-9+/=]{32,}")
_KNOWN_FORM = re.compile(
    r"(?<![\w-])(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16}|sk-(?=[\w-]*[A-Z])[\w-]{32,}|gh[pousr]_\w{30,}"
    r"|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abp]-\d[\w-]{20,}|wandb_v1_\w{30,}|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,}\.eyJ[\w.-]+|Bearer [\w.~+/=-]{16,})"
    r"|https://(hooks\.slack\.com|discord\.com/api/webhooks)/\S+"
    r"|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*)"
)
# Not a port before a path, an image's digest, Azure's container or ssh's user.
_LOGIN = re.compile(
    r"((?<=://)|(?<=endpoint_override=)(?!\w+://))[^\s/:@\[]*:(?!\d+[/?&])[^\s@]*@(?!sha256:)([^\s/?]*@)?"
    r"|((?<=http://)|(?<=https://))[^\s/?]*@"
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])(?P<name>[\w-]+(?==|["']: ?["'])|--[\w-]+(?= ))(?:=|["']: ?["']| )""")
_VALUE = re.compile(r"""[^\s&;,"']+""")
_IN_A_QUERY = re.compile(r"(?i)(?<=[?&])((x-amz-|x-goog-)?signature|sig|key)=[^\s&]+")
_SHORTEST = 6  # a shorter text is likely to occur elsewhere too, as an ordinary value
_UNIQUE = 16  # one of this length is also cut out of longer texts
_LONGEST = 1 << 14  # a longer one is data


class Attributes(dict[Any, Any]):
    """An object's attributes. Only one that matches `WRAPPED` inherits the object's name, as in `token.value`."""

    WRAPPED = re.compile(r"_*(val|value|content|data)")


def found_in(arguments: Any) -> Replacements:
    """The credentials within nested dicts, lists and tuples."""
    keys: set[Any] = set()
    named = {pair for pair in _texts(arguments, keys) if _SHORTEST <= len(pair[1]) <= _LONGEST}
    whole = {text for name, text in named if text not in keys and _is_credential(name, _str(text))}  # a key must stay
    unique = [_str(text) for text in whole if len(text) >= _UNIQUE]
    found: Replacements = dict.fromkeys(whole)
    for text in {text for _, text in named} - whole:
        if (rest := _without(_str(text), unique)) != _str(text):
            found[text] = (rest if isinstance(text, str) else rest.encode("latin-1")) if rest.strip() else None
    return found


def cleaned(value: Any) -> Any:
    """A JSON-like value without its credentials. It is the same object if it holds none."""

    def replaced(each: Any) -> Any:
        if isinstance(each, dict):
            return {replaced(key): replaced(item) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return [*map(replaced, each)]
        return found.get(each, each) if isinstance(each, Text) else each

    return replaced(value) if (found := found_in(value)) else value


def cut_from(text: str, settings: Any, *, limit: int) -> str:
    """The start of a free text, such as an error's, without the credentials in it or in `settings`."""
    for secret, rest in sorted(found_in(settings).items(), key=lambda pair: -len(pair[0])):
        text = text.replace(_str(secret), _str(rest or "***"))
    return _without(text[:limit], [])


def cleaned_json(text: Text) -> str | None:
    """None if it holds no credential, or is not JSON."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return None if (clean := cleaned(value)) is value else json.dumps(clean, indent=2) + "\n"


def _texts(value: Any, keys: set[Any]) -> Iterator[tuple[str, Text]]:
    """Each string with the name that it is stored under, in snake case. `keys` gains the keys of all dicts."""
    waiting, seen = [("", value)], set()
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, Text):
            yield name, value
        elif isinstance(value, dict | list | tuple | set | frozenset) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                keys.update(value)
                waiting += [("", key) for key in value if isinstance(key, str) and "://" in key]
                waiting += [(_child(name, key, value), item) for key, item in value.items() if _may_hold_text(item)]
            else:  # in a command line, an option names the item after it
                pairs = zip(["", *value], value, strict=False)
                waiting += [
                    (_snake_case(before) if _is_an_option(before, item) else name, item) for before, item in pairs
                ]


def _may_hold_text(value: Any) -> bool:
    return not (value is None or isinstance(value, int | float))


def _is_an_option(text: Any, after: Any) -> bool:
    return (
        isinstance(text, str) and text[:2] == "--" and "=" not in text and isinstance(after, str) and after[:2] != "--"
    )


def _child(name: str, key: Any, holder: dict[Any, Any]) -> str:
    if not isinstance(key, str) or (isinstance(holder, Attributes) and Attributes.WRAPPED.fullmatch(key)):
        return name
    is_inside_credential = not isinstance(holder, Attributes) and _NAME.search(name) and not name.endswith("token")
    return f"{name}_{_snake_case(key)}" if is_inside_credential else _snake_case(key)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower().strip("_")


def _str(text: Text) -> str:
    return text if isinstance(text, str) else text.decode("latin-1")


def _is_credential(name: str, text: str) -> bool:
    if text.startswith("${") or _ABOUT_A_CREDENTIAL.search(name) or ("token" in name and _MARKER.search(text)):
        return False
    if _NAME.search(name):
        return True
    if name.endswith("_token") or name == "auth":
        return not (_MODELS_TOKEN.search(name) or _WORDS.fullmatch(text))
    return name.rpartition("_")[2] == "key" and bool(_GENERATED.fullmatch(text))


def _without(text: str, known: list[str]) -> str:
    """The text with the credentials within it removed."""
    for secret in known:
        text = text.replace(secret, "")
    text = _KNOWN_FORM.sub("", _LOGIN.sub("", text))
    if "://" in text:
        text = _IN_A_QUERY.sub(r"\1=", text)
    if "{{" in text or "{%" in text:  # a template's assignments are code
        return text
    for match in reversed([*_ASSIGNMENT.finditer(text)]):
        value, name = _VALUE.match(text, match.end()), _snake_case(match["name"])
        if value and len(value[0]) >= _SHORTEST and value[0][:2] != "--" and _is_credential(name, value[0]):
            text = text[: value.start()] + text[value.end() :]
    return text
