"""Keeping secrets out of everything that is written down or shown.

A secret is recognised in three ways:

- by origin: a space took it from the environment (`sweeps.config.environment` finds those, and calls `use_secrets`);
- by value: it has been recognised once, so it is hidden wherever else it turns up;
- by form: the name that it is given under, or its place in a URL or a header.
"""

import ast
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

from sweeps.uploads import as_submitted

HIDDEN = "***"
SHORTEST = 4
"""Hiding a shorter value wherever it stands would hide ordinary text, and so give the value away."""
UNMISTAKABLE = 12
"""From this length on, a value is also hidden where it stands inside a longer word."""

_NAMES = r"password|passwd|passphrase|secret|(?:api|access|secret|account)[_-]?key"
_NAMES += r"|(?:api|auth|access|bearer|hf|hub|refresh|session)[_-]?token"
_SECRET_NAME = re.compile(rf"(^|[._-]|^pg)({_NAMES})$", re.I)
_DOUBTFUL_NAME = re.compile(r"(^|[._-])(token|key|pat|pass|pwd?|auth|credentials?)$", re.I)
"""These also name ordinary things, as `pad_token` and `sort_key` do, so the value decides."""
_GENERATED = re.compile(
    r"(?=[A-Za-z]*\d[A-Za-z\d]*[A-Za-z]\d)[A-Za-z\d]{12}"  # letters and digits in turn
    r"|(?=[A-Za-z]*\d{4})(?=\d*[A-Za-z])[A-Za-z\d]{16}"
    r"|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"
)
_RANDOM = r"(?:[\w.+/=%~-]{20,}|(?=[\w.+/=%~-]{0,20}\d)[\w.+/=%~-]{12,})"
"""Text that is too long to be a word of a vocabulary, such as the token `cls`."""
_VALUE = r"""(?!\.\.\.|(?:null|None)\b)(?:(?<=')[^'\n]+|(?<=")[^"\n]+|[^\s'"&;,)]+)"""
_ISSUED = r"\b()(?-i:hf_[A-Za-z0-9]{30,}|gh[pos]_[A-Za-z0-9]{30,}|sk-(?=[\w-]{0,40}[A-Z])[\w-]{30,})"
_PASSWORDS = [
    # user:PASSWORD@host, but not host:80/a@b
    re.compile(r"""(://[^/:\s]*:)(?:[^/\s]*|(?!\d+[/?])[^\s'"?]{0,200})(?=@)"""),
    re.compile(rf"""((?<![a-z])(?:{_NAMES}|(?<=;)pwd)(?:=['"]?|['"]?(?: = |: ?)['"])){_VALUE}""", re.I),
]
_TOKENS = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"(https?://){_RANDOM.replace('/', '')}(?=@[^@:/\s]*(?::\d+)?(?:[/\s]|$))",  # https://TOKEN@host
        r"""([?&][\w-]*(?:password|secret|token|signature|credential|(?<=[?&])sig)=)[^&\s'"]+""",
        rf"""((?:[?&][\w-]*key=|\btoken['"]?(?:=|: )['"]?|\bBearer |Authorization['"]?: ['"]?\w+ )){_RANDOM}""",
        _ISSUED,
    )
]
_IN_TEXT = _PASSWORDS + _TOKENS
"""In each pattern, the secret is what follows the first group."""
_ASSIGNED = re.compile(r"""(?<![\w.-])([\w.-]{1,80})\\?['"]?[ \t]*[=:][ \t]*\\?['"]?([^\s'"\\,;=]{1,400})""")
_SURE = [*_PASSWORDS, re.compile(_ISSUED), re.compile(rf"(\bBearer ){_RANDOM}")]
_REFERS = re.compile(r"[$/~.].*|[a-z_]\w{0,15}(\.[a-z_]\w{0,15})+\W*")
"""A variable, a path or an attribute, where a secret could stand."""
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_INTERPOLATION = re.compile(r"\$\{(?:[^{}]|\{[^{}]*\})*\}")
_WITH_DEFAULT = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)\s*,\s*(?!null\s*\})['\"]?([^${}'\"]+)['\"]?\s*\}")
_MASK = "\ue000"
"""Stands for an interpolation while a text is searched."""


@dataclass(frozen=True, repr=False)
class Secrets:
    """The values that a sweep must not show.

    `credentials` are hidden everywhere. `private` has the other values that came from the environment, each with its
    variable. They may be anything, so messages and logs show their reference, while a setting that equals one stays.
    """

    credentials: frozenset[str] = frozenset()
    private: frozenset[tuple[str, str]] = frozenset()


_in_use = Secrets()


def use_secrets(secrets: Secrets) -> None:
    """Hide these values in this process from now on, in place of those of the sweep before."""
    global _in_use
    _in_use = secrets


# Recognising a secret


def looks_generated(text: str) -> bool:
    """Whether a text is one word that a machine made up, as keys are, and no path."""
    is_word = re.fullmatch(r"[^\s/~.]\S{0,4000}", text) and "://" not in text
    return bool(is_word and _GENERATED.search(text) and not os.path.exists(text))


def is_credential(name: str, value: str) -> bool:
    """Whether a setting or a variable of this name holds a credential, and nothing else."""
    if _SECRET_NAME.search(name):
        return True
    if name.rpartition(".")[2] == "token":
        return bool(re.fullmatch(_RANDOM, value))
    return bool(_DOUBTFUL_NAME.search(name)) and looks_generated(value)


def is_replaceable(variable: str, value: str) -> bool:
    """Whether a variable is so surely a credential that another value of it changes no result."""
    return bool(_SECRET_NAME.search(variable) or (variable.endswith("TOKEN") and looks_generated(value)))


def secrets_in(value: Any, key: str = "") -> list[str]:
    """The secrets that a text or the settings under `key` show by their form. An interpolation is none."""
    if isinstance(value, Mapping):
        return [found for name, item in value.items() for found in secrets_in(item, _key_within(key, name))]
    if isinstance(value, list | tuple):
        return [found for name, item in _keyed(value, key) for found in secrets_in(item, name)]
    if not isinstance(value, str):
        return []
    text = _INTERPOLATION.sub(_MASK, value)
    found = [text] if _MASK not in text and is_credential(key, text) else _matched(_IN_TEXT, text)
    found += [match[2] for match in _WITH_DEFAULT.finditer(value) if _has_secret_default(match, key)]
    return [secret for secret in found if secret.strip("*") and _MASK not in secret]


def _matched(patterns: Sequence[re.Pattern[str]], text: str) -> list[str]:
    """What follows the first group in each match of these patterns."""
    return [match[0][len(match[1]) :] for pattern in patterns for match in pattern.finditer(text)]


def _key_within(key: str, name: Any) -> str:
    """The `choices` of a range are values of the key above them."""
    return key if name == "choices" else str(name)


def _keyed(items: Sequence[Any], key: str) -> Iterator[tuple[str, Any]]:
    """Each item of a list with its key. In a command line, that is the option before it."""
    for before, item in zip([None, *items], items, strict=False):
        is_option = isinstance(before, str) and before.startswith("--") and not str(item).startswith("-")
        yield (str(before) if is_option else key), item


def _has_secret_default(reference: re.Match[str], key: str) -> bool:
    return is_credential(key, reference[2]) or is_credential(reference[1], reference[2])


def is_real(secret: str) -> bool:
    """Whether what stands in a secret's place is one, unlike the words `password` or `<your key>` in an example."""
    return bool(re.fullmatch(r"(?=.*[a-zA-Z])(?=.*\d)[^\s{}<>]{6,}|(?=.*[a-z])(?=.*[A-Z])[^\s{}<>]{20,}", secret))


def secrets_in_source(source: str) -> list[tuple[int, str]]:
    """The line and the value of each secret that is written out in Python code, comments included."""
    known = secret_values()
    found = []
    for number, line in enumerate(source.splitlines(), 1):
        found += [(number, secret) for secret in known if secret in line]
        found += [(number, match[0]) for match in re.finditer(_ISSUED, line)]
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return found
    for name, node in _named_texts(tree):
        found += [(node.lineno, secret) for secret in secrets_in(node.value, name) if is_real(secret)]
    return sorted(set(found))


def secrets_in_text(text: str) -> list[str]:
    """The secrets that are written out in a shell script, a notebook or a settings file of any syntax.

    A mere `key` or `token` is not taken for one, since records of data have those. An environment variable is.
    """
    found = _matched(_SURE, text)
    for name, value in _ASSIGNED.findall(text):
        if _SECRET_NAME.search(name) or name.isupper():
            found += secrets_in(value, name)
    return [one for one in found if is_real(one) and not _REFERS.fullmatch(one)] + _PRIVATE_KEY.findall(text)


def _named_texts(tree: ast.AST) -> Iterator[tuple[str, ast.Constant]]:
    """Each literal text, with every name that the code gives it, and once without."""
    for node in ast.walk(tree):
        pairs: Iterable[tuple[Any, Any]] = ()
        match node:
            case ast.Constant():
                pairs = [("", node)]
            case ast.Assign():
                pairs = [(target, node.value) for target in node.targets]
            case ast.AnnAssign():
                pairs = [(node.target, node.value)]
            case ast.keyword():
                pairs = [(node.arg, node.value)]
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
            case ast.arguments():
                pairs = zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
                pairs = [*pairs, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
            case ast.Call(func=ast.Attribute(attr="get" | "getenv" | "setdefault"), args=[name, default]):
                pairs = [(name, default)]
            case ast.Call(func=ast.Attribute(attr="add_argument" | "option"), args=[*_, flag]):
                pairs = [(flag, one.value) for one in node.keywords if one.arg == "default"]
        for name, value in pairs:
            if isinstance(value, ast.Constant) and isinstance(value.value, str):
                yield _name_of(name), value


def _name_of(target: ast.AST | str | None) -> str:
    """`API_KEY` for `self.API_KEY`, for `"API_KEY"` and for `os.environ["API_KEY"]`."""
    text = ast.unparse(target) if isinstance(target, ast.AST) else target or ""
    return re.split(r"[.']", text.rstrip("']"))[-1]


def environment_credentials() -> dict[str, str]:
    """By variable: the credentials in this process's environment that could not be an ordinary word."""
    return {name: value for name in os.environ if _may_name_secret(name) and (value := _credential_in(name))}


@lru_cache(maxsize=4096)
def _may_name_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _DOUBTFUL_NAME.search(name) or re.search("(PASSWORD|SECRET|TOKEN)$", name))


def _credential_in(variable: str) -> str | None:
    value = os.environ.get(variable, "")
    if _DOUBTFUL_NAME.search(variable) and not (_SECRET_NAME.search(variable) or variable.endswith("TOKEN")):
        return value if looks_generated(value) else None
    is_long = re.fullmatch(_RANDOM, value) or (len(value) >= 8 and is_real(value))
    return value if is_long and not os.path.exists(value) else None


def secret_values() -> list[str]:
    """Every known credential that is distinct enough to search a file for."""
    distinct = {one for one in _in_use.credentials if len(one) >= UNMISTAKABLE or is_real(one)}
    return sorted(distinct | set(environment_credentials().values()))


def holds_secret(value: Any, key: str = "") -> bool:
    """Whether a text or the settings under `key` have a secret written out."""
    return bool(secrets_in(value, key)) or hide_credentials(value) != value


# Hiding it


def redact(value: Any, key: str = "") -> Any:
    """Return the value with `***` for its secrets. It may be free text, or the settings under a dotted `key`.

    Everything that is written down passes through here, so a Ray job's temporary paths also become the submitter's.
    """
    if isinstance(value, Mapping):
        return {name: redact(item, _key_within(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, name) for name, item in _keyed(value, key)]
    if not isinstance(value, str) or not value:
        return value
    text = _hide_values(as_submitted(value), _in_use.credentials.union(environment_credentials().values()))
    if not key:
        for private, variable in sorted(_in_use.private, reverse=True):  # a value comes before its own beginning
            text = _hide_values(text, frozenset([private]), f"${{oc.env:{variable}}}")
    return _hide_by_form(text, key)


def hide_credentials(value: Any) -> Any:
    """Hide only the known credentials, in any text within a job's result. Everything else keeps its type."""
    if type(value) is dict:
        return {name: hide_credentials(item) for name, item in value.items()}
    if type(value) is list:
        return [hide_credentials(item) for item in value]
    return _hide_values(value, frozenset(secret_values())) if isinstance(value, str) else value


def without_passwords(value: Any, key: str) -> Any:
    """Hide only what is surely a password, by its name or its place in a URL. What is left may matter to a result."""
    if isinstance(value, Mapping):
        return {name: without_passwords(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [without_passwords(item, name) for name, item in _keyed(value, key)]
    if not isinstance(value, str) or not value:
        return value
    return HIDDEN if _SECRET_NAME.search(key) else _hide_by_form(value, "", _PASSWORDS)


def _hide_values(text: str, values: frozenset[str], replacement: str = HIDDEN) -> str:
    pattern = _pattern_of(values)
    return pattern.sub(replacement, text) if pattern else text


@lru_cache(maxsize=64)
def _pattern_of(values: frozenset[str]) -> re.Pattern[str] | None:
    """Matches each value as it is, as a URL, JSON or `repr` would write it, and line by line."""
    spellings: set[str] = set()
    for value in values:
        encoded = value.encode(errors="replace")
        spellings |= {value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(encoded, safe=""), quote_plus(encoded)}
        spellings |= {line for line in value.splitlines() if len(line) >= UNMISTAKABLE}
    parts = [
        re.escape(one) if len(one) >= UNMISTAKABLE else rf"(?<![^\W_])(?<!\d\.){re.escape(one)}(?![^\W_])"
        for one in sorted(spellings, key=len, reverse=True)
        if len(one) >= SHORTEST
    ]
    return re.compile("|".join(parts)) if parts else None


def _hide_by_form(text: str, key: str, patterns: Sequence[re.Pattern[str]] = _IN_TEXT) -> str:
    """Hide what `secrets_in` finds. Interpolations stay, so that a stored space still says where a secret is."""
    text = _WITH_DEFAULT.sub(lambda one: f"${{oc.env:{one[1]}}}" if _has_secret_default(one, key) else one[0], text)
    interpolations = _INTERPOLATION.findall(text)
    if not interpolations and is_credential(key, text):
        return HIDDEN
    masked = _INTERPOLATION.sub(_MASK, text)
    for pattern in patterns:
        masked = pattern.sub(lambda one: one[0] if _MASK in one[0][len(one[1]) :] else one[1] + HIDDEN, masked)
    for interpolation in interpolations:
        masked = masked.replace(_MASK, interpolation, 1)
    return masked


def is_redacted(value: Any, key: str) -> bool:
    """Whether a stored setting has `***` where its form calls for it. Elsewhere, `***` is the user's own text."""
    if isinstance(value, Mapping):
        return any(is_redacted(item, str(name)) for name, item in value.items())
    if isinstance(value, list):
        return any(is_redacted(item, name) for name, item in _keyed(value, key))
    if not isinstance(value, str) or HIDDEN not in value:
        return False
    return _hide_by_form(value.replace(HIDDEN, "x" * 20), key) == value


def may_equal(stored: Any, value: Any, key: str = "") -> bool:
    """Whether the stored setting under `key` could be this value, although parts of it are hidden."""
    if redact(stored, key) == redact(value, key):
        return True
    if isinstance(stored, list) and isinstance(value, list):
        pairs = zip(_keyed(stored, key), value, strict=False)
        return len(stored) == len(value) and all(may_equal(old, new, name) for (name, old), new in pairs)
    if isinstance(value, str) and is_redacted(stored, key):
        return re.fullmatch(".*".join(map(re.escape, str(stored).split(HIDDEN))), value) is not None
    return False
