"""Checks the tags, processor, linked libraries and entry point of each wheel that is named."""

import re
import sys
import zipfile
from pathlib import Path

import lief
from packaging.utils import parse_wheel_filename

_GLIBC = r"lib(c|m|dl|rt|util|pthread)\.so\.\d|libgcc_s\.so\.1|ld-linux.*"
_WINDOWS = (
    r"(python3|kernel32|ntdll|msvcrt|vcruntime140|advapi32|userenv|ws2_32|bcrypt(primitives)?"
    r"|api-ms-win-.*)\.dll"
)
# For each platform, its processor and the libraries that every such system has.
_PLATFORMS = {
    "manylinux2014_x86_64": ("X86_64", _GLIBC),
    "manylinux2014_aarch64": ("ARM64", _GLIBC),
    "win_amd64": ("X86_64", _WINDOWS),
    "macosx_11_0_arm64": ("ARM64", r"/usr/lib/lib(System\.B|iconv\.2|charset\.1)\.dylib"),
}
_ENTRY_POINT = "PyInit__native"
_DATA = ("_native.pyi", "py.typed", "view/assets/page.html")


def faults_of(path: Path) -> list[str]:
    tags = parse_wheel_filename(path.name)[3]
    known = [tag.platform for tag in tags if tag.platform in _PLATFORMS]
    if not known or {(tag.interpreter, tag.abi) for tag in tags} != {("cp310", "abi3")}:
        return [f"its tags are not cp310-abi3 and one of {', '.join(_PLATFORMS)}"]
    processor, allowed = _PLATFORMS[known[0]]

    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        modules = [name for name in names if name.endswith((".so", ".pyd"))]
        if len(modules) != 1:
            return [f"it must hold one compiled module, not {modules}"]
        content = wheel.read(modules[0])
    module = lief.parse(content).abstract
    # A Mach-O library lists its own name too.
    libraries = sorted({name for name in module.libraries if "_native" not in name})
    exported = {each.name.removeprefix("_") for each in module.exported_functions}
    print(f"{path.name} links to {', '.join(libraries)}")

    faults = [f"it lacks {name}" for name in _DATA if f"scaffold_cpu/{name}" not in names]
    faults += [f"it needs {it}" for it in libraries if not re.fullmatch(allowed, it, re.IGNORECASE)]
    if module.header.architecture.name != processor:
        faults.append(f"it is for {module.header.architecture.name}")
    if _ENTRY_POINT not in exported:
        faults.append(f"it does not export {_ENTRY_POINT}")
    if b"an injected panic" in content:
        faults.append("it was built with the faults feature")
    return faults


if __name__ == "__main__":
    found = [f"{name}: {fault}" for name in sys.argv[1:] for fault in faults_of(Path(name))]
    sys.exit("\n".join(found) or None)
