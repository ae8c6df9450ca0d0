"""The `Params` struct that a family's kernels take."""

from functools import cache
from itertools import groupby

from tunekit.kernels.call import Call
from tunekit.kernels.cuda.common.block_mask import StoredBits
from tunekit.kernels.family import Family, Variant
from tunekit.kernels.launch import Struct
from tunekit.kernels.parameters import Parameters, parameters
from tunekit.problem import Spec

Declaration = tuple[str, str, str]  # of fields of `Params`: C type, names, meaning
_ELEMENT_TYPES = {"float32": "float", "int32": "int", "int64": "i64", "uint8": "unsigned char", "mask": "void"}
_NUMBER_TYPES = {"q": "i64", "f": "float", "i": "int"}
_NAMES_IN_A_LINE = 6
_ONLY_WHERE_USED = frozenset({"score_mod", "block_mask", "mask_mod"})  # these have many fields


@cache
def declarations(
    family: Family, spec: Spec, own: tuple[str, ...], own_pointers: tuple[str, ...] = ()
) -> list[Declaration]:
    """The fields of `Params`, for common/params.cuh.j2. A family's own pointers and whole numbers follow the call's."""
    given, fields = _of_calls(family, spec), []
    for tensor in given.tensors:
        element = _ELEMENT_TYPES.get(tensor.element, "unsigned short")
        fields.append((f"{element}*" if tensor.written else f"const {element}*", tensor.name, tensor.meaning))
    fields += [("void*", name, "") for name in own_pointers]
    runs = [(code, [name for name, _ in run]) for code, run in groupby(given.numbers, lambda number: number.code)]
    if spec.block_mask:
        own = (*StoredBits._fields, *own)
    for code, names in (*runs, ("i", list(own))):
        for first in range(0, len(names), _NAMES_IN_A_LINE):
            fields.append((_NUMBER_TYPES[code], ", ".join(names[first : first + _NAMES_IN_A_LINE]), ""))
    return fields


def params(variant: Variant, call: Call, own: tuple[int, ...]) -> Struct:
    """The `Params` of one call, with the values of the family's own whole numbers."""
    given = _of_calls(variant.family, variant.spec)
    if variant.spec.block_mask:
        own = (*StoredBits.of(variant.spec, call), *own)
    return Struct(given.pointers, given.codes + "i" * len(own), given.values(call) + own)


@cache
def _of_calls(family: Family, spec: Spec) -> Parameters:
    """All that the family's features read, so that a part can name a field whether or not its feature is on."""
    # Every forward kernel has scores/scale.cuh, which names the scales of an 8-bit Q and K.
    implied = "backward" if family.operation == "backward" else "qk_dtype"
    features = (family.features | {implied}) - (_ONLY_WHERE_USED - spec.features)
    return parameters(features, spec.score_mod, spec.mask_mod)
