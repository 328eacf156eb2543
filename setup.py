"""What pyproject.toml cannot say: packages that are found beside two that are mapped, and two lists of requirements."""

from pathlib import Path

from setuptools import find_packages, setup

lists = [Path(name).read_text(encoding="utf-8") for name in ("requirements-predict.txt", "requirements.txt")]
lines = "\n".join(lists).splitlines()
setup(
    packages=[*find_packages(include=["cpn", "cpn.*"]), "cpn.schedules", "cpn.slurm"],
    install_requires=[line for line in lines if line[:1].isalpha()],
)
