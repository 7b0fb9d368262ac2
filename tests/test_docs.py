"""Tests that the manual is complete and that its links resolve."""

import dataclasses
import inspect
import re

import pytest
from mmengine.registry import Registry
from mmpretrain import registry

from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.loaders import BatchLoader, TrainLoader
from mscvit_mm.datasets.transforms import BatchAugment
from mscvit_mm.engine import config_keys
from mscvit_mm.models import Arch

from .helpers import PROJECT_ROOT

PAGES = [
    *PROJECT_ROOT.glob("*.md"),
    *PROJECT_ROOT.glob("docs/*.md"),
    PROJECT_ROOT / "configs/README.md",
]
# Arguments that the runner passes, and keys that mmengine or mmpretrain define.
FOREIGN_NAMES = {
    *("self", "runner", "dataloader", "params", "optimizer", "end", "epoch_length", "dataset"),
    *("seed", "transform", "device", "uncropped", "batch_size", "sampler", "backbone", "head"),
    *("custom_hooks", "default_hooks", "load_from", "param_scheduler", "randomness", "work_dir"),
}


def list_own_parameters(cls):
    for base in cls.__mro__:
        if base.__module__.startswith("mscvit_mm") and "__init__" in vars(base):
            parameters = inspect.signature(base.__init__).parameters.values()
            yield from (p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)


def test_config_reference_is_complete():
    expected = {*config_keys._TOP_LEVEL_KEYS, *config_keys._SHORT_KEYS, *config_keys._BY_RULE_KEYS}
    for cls in (Arch, BatchAugment, EvalTransform):
        expected |= {field.name for field in dataclasses.fields(cls)}
    expected |= {*list_own_parameters(BatchLoader), *list_own_parameters(TrainLoader)}
    for table in filter(lambda value: isinstance(value, Registry), vars(registry).values()):
        for name, cls in table.module_dict.items():
            if cls.__module__.startswith("mscvit_mm"):
                expected |= {name, *list_own_parameters(cls)}
    documented = re.findall(r"`(\w+)`", (PROJECT_ROOT / "docs/config-reference.md").read_text())
    assert expected - FOREIGN_NAMES - set(documented) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT_ROOT)))
def test_links_resolve(page):
    for link, anchor in re.findall(
        r'(?:\]\(|src=")(?!https:)([^)"#]*)#?([^)"]*)', page.read_text()
    ):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link
