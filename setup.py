from pathlib import Path

from setuptools import find_packages, setup

config_directories = [".".join(path.parts) for path in Path("configs").glob("**") if path.is_dir()]
config_packages = [f"mscvit_mm.{name}" for name in config_directories if "__pycache__" not in name]

setup(
    name="mscvit_mm",
    version="0.6.0",
    description="MSCViT for mmpretrain: train an image classifier from scratch on a small data set",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    # Not 3.14: mmengine alone fails there, so the environments that we extend are older.
    python_requires=">=3.12",
    packages=[*find_packages(include=["mscvit_mm*"]), *config_packages],
    package_dir={"mscvit_mm": "mscvit_mm", "mscvit_mm.configs": "configs"},
    package_data={"": ["*.yml", "*.md", "*.csv", "*.jinja"]},
    entry_points={"console_scripts": ["mscvit = mscvit_mm.cli:main"]},
    install_requires=[
        "mmcv-lite>=2.1,<2.3",
        "mmengine==0.10.7",
        "mmpretrain==1.2.0",
        "torch>=2.11",
        "torchvision>=0.26",
        "filelock",
        "fvcore",
        "grad-cam>=1.5",
        "huggingface_hub",
        "imagecodecs",
        "jinja2",
        "matplotlib>=3.6",
        "numpy>=2",
        "onnx",
        "onnxruntime",
        "onnxscript",
        "openpyxl",
        "pillow>=11.3",
        "pillow-heif",
        "PyWavelets",
        "rich",
        "safetensors",
        "scikit-learn",
        "scipy",
        "setuptools",  # mmengine's runner imports it, and does not declare it.
        "tifffile",
        "timm>=1.0.22",
    ],
    extras_require={
        "dev": ["mypy", "onedl-mmsegmentation", "pytest", "pytest-xdist", "ruff", "tensorboard"],
        "segmentation": ["onedl-mmsegmentation"],
    },
)
