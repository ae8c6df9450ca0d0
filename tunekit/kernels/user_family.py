"""A family from a user's own files. Loading one runs its module, so no table or log may name a path."""

import hashlib
import re
import sys
import traceback
import types
from functools import cache
from pathlib import Path

from tunekit.errors import TunekitError
from tunekit.kernels.family import API_VERSION, Family, Knob
from tunekit.kernels.registry import BUILT_IN, built_in

_LANGUAGES = ("cuda", "triton")
_NAME = re.compile(r"[a-z][a-z0-9_]*")


def resolve_family(name_or_path: str | Path) -> Family:
    """A built-in family by name, or a user's by the path of its module or of a folder that holds family.py."""
    text = str(name_or_path)
    path = Path(text).expanduser()
    if text in BUILT_IN or not (text.endswith(".py") or "/" in text or (path / "family.py").is_file()):
        return built_in(text)
    return _load((path / "family.py" if path.is_dir() else path).resolve())


@cache
def _load(path: Path) -> Family:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise TunekitError(f"cannot read the family {path}: {error.strerror}") from error
    module = types.ModuleType(f"tunekit_family_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look a class's module up by name
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise TunekitError(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    family = getattr(module, "FAMILY", None)
    if not isinstance(family, Family):
        raise TunekitError(f"{path} must set FAMILY to an instance of a subclass of tunekit.family.Family")
    if fault := _fault(family):
        raise TunekitError(f"{path}: {fault}")
    for role in ("template", "space"):
        file = path.parent / getattr(family, role)
        if not file.is_file():
            raise TunekitError(f"{path}: its {role} {file} does not exist")
        setattr(family, role, file)
    # A trial is trusted while its variant's hash stands, and mending a launch must not leave it standing.
    constants, digest = family.constants, hashlib.sha256(source).hexdigest()
    vars(family)["constants"] = lambda *arguments: {**constants(*arguments), "_module": digest}
    return family


def _fault(family: Family) -> str | None:
    if not hasattr(family, "api_version"):
        return f"the family must state the api_version that it was written for; this tunekit has {API_VERSION}"
    if family.api_version != API_VERSION:
        return f"the family was written for api_version {family.api_version!r}, and this tunekit has {API_VERSION}"
    for attribute in ("name", "language", "template", "space"):
        if not isinstance(getattr(family, attribute, None), str | Path):
            return f"the family must set {attribute}, as a string"
    if not _NAME.fullmatch(str(family.name)):
        return f"the name {family.name!r} must be lower-case letters, digits and underscores"
    if family.name in (*BUILT_IN, "torch"):
        return f"the name {family.name!r} is taken by a built-in family"
    if family.language not in _LANGUAGES:
        return f"language must be {' or '.join(_LANGUAGES)}, not {family.language!r}"
    knobs = getattr(family, "knobs", None)
    if not isinstance(knobs, tuple | list) or not all(isinstance(knob, Knob) for knob in knobs):
        return "the family must set knobs, as a tuple of Knob"
    taken: set[str] = set()
    for knob in knobs:
        if not _NAME.fullmatch(str(knob.name)):
            return f"the knob name {knob.name!r} must be lower-case letters, digits and underscores"
        if knob.name in taken:
            return f"the knob name {knob.name} is taken by another knob"
        if not _are_values(knob.values):
            return f"the knob {knob.name} needs a tuple of whole numbers from 0, of booleans, or of lower-case words"
        taken.add(knob.name)
    return None


def _are_values(values: object) -> bool:
    """Whether `Knob.checked` can read each of them back from text."""
    if not isinstance(values, tuple | list | range) or len({type(value) for value in values}) != 1:
        return False
    return all(v >= 0 if isinstance(v, int) else isinstance(v, str) and v == v.strip().lower() for v in values)
