"""Maps the source folders into one package, so that only `ipukeras` is installed at top level."""

from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).parent
FOLDERS = {
    "ipukeras": "ipukeras",
    "ipukeras.applications": "applications",
    "ipukeras.callbacks": "callbacks",
    "ipukeras.compiler_core": "compiler_core",
}


def packages(name: str, folder: Path) -> list[str]:
    """`name` and its subpackages. Links are skipped: they only serve editors and checkers."""
    found = [name]
    for child in sorted(folder.iterdir()):
        if not child.is_symlink() and (child / "__init__.py").is_file():
            found += packages(f"{name}.{child.name}", child)
    return found


setup(
    packages=[found for name, folder in FOLDERS.items() for found in packages(name, ROOT / folder)],
    package_dir=FOLDERS,
    package_data={
        "ipukeras": ["py.typed"],
        "ipukeras.compiler_core.kernels.native": ["*.cpp", "*.h"],
    },
)
