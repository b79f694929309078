import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
# Read as text, since importing the package needs torch.
(VERSION,) = re.findall(r'__version__ = "(.+)"', (HERE / "dml_dist/__init__.py").read_text(encoding="utf-8"))
TRANSFORMERS = ["accelerate", "transformers>=4.57"]
SENTENCE_TRANSFORMERS = [*TRANSFORMERS, "datasets", "sentence-transformers>=6.3"]

setup(
    name="dml_dist",
    version=VERSION,
    description="Exact distributed losses, miners and queues for pytorch-metric-learning",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["dml_dist", "dml_dist.*"]),
    package_data={"dml_dist": ["py.typed"]},
    install_requires=[
        "torch>=2.11",
        "pytorch-metric-learning>=2.9,<2.10",
        "faiss-cpu>=1.8",
        "tqdm",
        "cloudpickle",
    ],
    extras_require={
        "transformers": TRANSFORMERS,
        "sentence-transformers": SENTENCE_TRANSFORMERS,
        "dev": [
            *SENTENCE_TRANSFORMERS,
            "ftfy",  # for open_clip
            "hypothesis",
            "lightning",
            "matplotlib",
            "mypy",
            "pytest",
            "pytest-xdist",
            "pytrec-eval-terrier",
            "record-keeper",
            "ruff",
            "tensorboard",
            "torchdata",
            "triton>=3.6; sys_platform == 'linux'",
        ],
    },
)
