"""Turns the headers in csrc/interface into what the bindings must know of them: every name, once.

The headers keep to a plain form: structs of data members, one-line enums and constants, and kernels.
"""

import keyword
import re
from pathlib import Path

INTERFACE = Path(__file__).resolve().parent.parent / "interface"
WITHOUT_KERNELS = ("types.h", "device.h")


def _fields(members: str) -> list[str]:
    return re.findall(r"(\w+)\s*[,;]", members)


def _in_python(name: str) -> str:
    return name + "_" * keyword.iskeyword(name)


def declarations() -> str:
    """C++ that defines `each_field` for the structs, `names_of` for the enums, and `each_export`."""
    headers = [path for path in sorted(INTERFACE.glob("*.h")) if path.name not in WITHOUT_KERNELS]
    text = re.sub(r"//.*", "", "".join(path.read_text(encoding="utf-8") for path in headers))
    lines = [*(f'#include "interface/{path.name}"' for path in headers), "namespace sparsepool {"]
    for struct, members in re.findall(r"struct (\w+) \{(.*?)\};", text, re.DOTALL):
        visits = " ".join(f'SPARSEPOOL_FIELD({name}, "{_in_python(name)}");' for name in _fields(members))
        lines.append(f"template <typename Visit> void each_field({struct}& all, Visit visit) {{ {visits} }}")
    for enum, values in re.findall(r"enum class (\w+) \{(.*?)\};", text):
        names = ", ".join(f'"{name}"' for name in _fields(values + ","))
        lines.append(f"inline std::vector<const char*> names_of({enum}) {{ return {{{names}}}; }}")
    exports = re.findall(r"void (\w+)\(const \w+& args, const Launch& launch\);", text)
    exports += re.findall(r"constexpr int (\w+) =", text)
    visits = " ".join(f'visit("{name}", {name});' for name in exports)
    lines.append(f"template <typename Visit> void each_export(Visit visit) {{ {visits} }}")
    return "\n".join([*lines, "}", ""])


def write(folder: Path) -> None:
    """An unchanged file keeps its time, so that nothing is compiled again."""
    target, text = folder / "declarations.h", declarations()
    if not target.exists() or target.read_text(encoding="utf-8") != text:
        target.write_text(text, encoding="utf-8")
