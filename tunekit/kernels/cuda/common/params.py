"""The `Params` struct that a family's kernels take."""

from itertools import groupby

from tunekit.kernels.parameters import Parameters

Declaration = tuple[str, str, str]  # of fields of `Params`: C type, names, meaning
_ELEMENT_TYPES = {"float32": "float", "int32": "int", "int64": "i64", "uint8": "unsigned char", "mask": "void"}
_NUMBER_TYPES = {"q": "i64", "f": "float", "i": "int"}
_NAMES_IN_A_LINE = 6


def declarations(given: Parameters, own: tuple[str, ...], own_pointers: tuple[str, ...] = ()) -> list[Declaration]:
    """The fields of `Params`, for parts/params.cuh.j2. A family's own pointers and whole numbers follow the call's."""
    fields = []
    for tensor in given.tensors:
        element = _ELEMENT_TYPES.get(tensor.element, "unsigned short")
        fields.append((f"{element}*" if tensor.written else f"const {element}*", tensor.name, tensor.meaning))
    fields += [("void*", name, "") for name in own_pointers]
    runs = [(code, [name for name, _ in run]) for code, run in groupby(given.numbers, lambda number: number.code)]
    for code, names in (*runs, ("i", list(own))):
        for first in range(0, len(names), _NAMES_IN_A_LINE):
            fields.append((_NUMBER_TYPES[code], ", ".join(names[first : first + _NAMES_IN_A_LINE]), ""))
    return fields
