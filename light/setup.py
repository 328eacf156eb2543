"""The light install, `pip install ./light`: the same files, with only the requirements of prediction.

It has the distribution's own name and a version that ends in "+light". So pip replaces either install with the other,
where two names would leave two owners of the same files, and removing one would break the other.
"""

import runpy
import tomllib
from pathlib import Path

from setuptools import find_packages, setup

root = Path("..")
settings = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
project, layout = settings["project"], settings["tool"]["setuptools"]
requirements = (root / "requirements-predict.txt").read_text(encoding="utf-8").splitlines()
entry_points = {"console_scripts": project["scripts"], **project.get("entry-points", {})}

setup(
    name=project["name"],
    version=runpy.run_path(str(root / "cpn/__init__.py"))["__version__"] + "+light",
    description=project["description"],
    python_requires=project["requires-python"],
    classifiers=project.get("classifiers", []),
    install_requires=[line for line in requirements if line[:1].isalpha()],
    extras_require=project["optional-dependencies"],
    entry_points={
        group: [f"{name} = {target}" for name, target in entries.items()] for group, entries in entry_points.items()
    },
    packages=sorted({*find_packages(str(root), include=["cpn", "cpn.*"]), *layout["package-dir"]}),
    package_dir={package: (root / folder).as_posix() for package, folder in layout["package-dir"].items()},
    # pyproject.toml names all packages "*", and `setup` names them "".
    package_data={package.strip("*"): files for package, files in layout["package-data"].items()},
)
