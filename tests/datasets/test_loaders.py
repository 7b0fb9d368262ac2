"""Tests for the training data loaders."""

import numpy as np
import pytest
import torch
from mmengine import DefaultScope
from mmpretrain.registry import MODELS
from PIL import Image

from mscvit_mm.datasets import Cifar100Images, StockImages, loaders
from mscvit_mm.datasets.io.eval_transform import EvalTransform
from mscvit_mm.datasets.loaders import BatchLoader, PipelineLoader
from mscvit_mm.zoo import load_config
from tests.helpers import make_cifar100, make_class_directories, save_image

CPU = torch.device("cpu")
CIFAR_CONFIG_NAMES = ["mscvit-t_cifar100", "mscvit-t_cifar100-fast"]


@pytest.fixture(autouse=True)
def _default_scope():
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        yield


def create_directory_dataset(root, **options):
    """Return a dataset of the class directories under `root`."""
    return StockImages(dict(type="CustomDataset", data_root=str(root)), **options)


def create_batch_loader(root, **options):
    """Return a `BatchLoader` of 16 x 16 images from `root`, with batch size 8 and seed 0."""
    return BatchLoader(create_directory_dataset(root), 8, 0, EvalTransform(16, 16), CPU, **options)


def create_paper_loader(data_root, **options):
    """Return a `PipelineLoader` with the paper's pipeline and sampler, batch size 6 and seed 0."""
    loader_cfg = load_config("mscvit-t_cifar100").train_dataloader
    dataset = Cifar100Images(data_root, pipeline=loader_cfg.dataset.pipeline)
    return PipelineLoader(dataset, 6, 0, loader_cfg.sampler, **options)


def build_color_preserving_preprocessor(cfg):
    """Build the data preprocessor of `cfg` without the augmentations that change colors."""
    overrides = {"num_classes": 100, "erase_prob": 0, "batch_augments": None, "strength": 0}
    return MODELS.build({**cfg.data_preprocessor, **overrides})


def collect_inputs(loader):
    """Return the concatenated inputs of one epoch of `loader`."""
    return torch.cat([batch["inputs"] for batch in loader])


def test_streamed_batches_equal_resident_batches(color_dataset):
    resident_loader = create_batch_loader(color_dataset, memory=None)
    streaming_loader = create_batch_loader(color_dataset, memory=0)
    assert resident_loader.resident.dtype == torch.uint8 and streaming_loader.resident is None
    assert torch.equal(collect_inputs(resident_loader), collect_inputs(streaming_loader))


def test_streamed_labels_match_images(color_dataset):
    for batch in create_batch_loader(color_dataset, memory=0):
        # The class order (blue, green, red) is the reverse of the channel order.
        assert torch.equal(2 - batch["inputs"].float().mean((2, 3)).argmax(1), batch["labels"])


def test_streamed_batches_depend_on_epoch(color_dataset):
    loader = create_batch_loader(color_dataset, memory=0)
    first_epoch_inputs = collect_inputs(loader)
    loader.epoch = 1
    assert not torch.equal(collect_inputs(loader), first_epoch_inputs)


def test_ranks_get_disjoint_shards(color_dataset, monkeypatch):
    shards = []
    for rank in (0, 1):
        monkeypatch.setattr(loaders, "get_dist_info", lambda rank=rank: (rank, 2))
        shards.append(create_batch_loader(color_dataset).sample_indices())
    assert np.shape(shards) == (2, 2, 8) and len(np.unique(shards)) == 32


def test_balanced_sampling(tmp_path):
    dataset = create_directory_dataset(make_class_directories(tmp_path, {"a": 200, "b": 10}))
    loader = BatchLoader(dataset, 10, 0, EvalTransform(8, 8), CPU, balanced=True)
    assert 0.4 < torch.cat([batch["labels"] for batch in loader]).float().mean() < 0.6


def test_pipeline_batches_do_not_depend_on_num_workers(tmp_path):
    data_root = make_cifar100(tmp_path)
    serial_loader = create_paper_loader(data_root)
    parallel_loader = create_paper_loader(data_root, num_workers=2, persistent_workers=True)
    for epoch in (0, 1):
        serial_loader.epoch = parallel_loader.epoch = epoch
        assert torch.equal(collect_inputs(serial_loader), collect_inputs(parallel_loader))


def test_repeated_augmentation_yields_distinct_views(tmp_path):
    loader = create_paper_loader(make_cifar100(tmp_path))
    loader.epoch = 1
    # An epoch has 3 views each of 8 of the 24 images.
    assert len(np.unique(loader.sample_indices())) == 8
    assert len(collect_inputs(loader).flatten(1).unique(dim=0)) == 24


@pytest.mark.parametrize("config_name", CIFAR_CONFIG_NAMES)
def test_evaluation_channel_order_is_rgb(tmp_path, config_name):
    cfg = load_config(config_name)
    preprocessor = build_color_preserving_preprocessor(cfg)
    pipeline = cfg.test_dataloader.dataset.pipeline
    cifar = Cifar100Images(make_cifar100(tmp_path / "cifar"), pipeline=pipeline, limit=None)
    save_image(Image.fromarray(cifar.listing.images[0]), tmp_path / "png/red/0.png")
    samples = (
        cifar[0],
        create_directory_dataset(tmp_path / "png", pipeline=pipeline)[0],
        create_directory_dataset(tmp_path / "png", pipeline=pipeline, cache=True)[0],
    )
    inputs = preprocessor({"inputs": [sample["inputs"] for sample in samples]})["inputs"]
    assert torch.equal(inputs[0], inputs[1]) and torch.equal(inputs[0], inputs[2])
    assert inputs[0].mean((1, 2)).argmax() == 0


@pytest.mark.parametrize("config_name", CIFAR_CONFIG_NAMES)
def test_training_channel_order_is_rgb(tmp_path, config_name):
    cfg, data_root = load_config(config_name), make_cifar100(tmp_path)
    preprocessor = build_color_preserving_preprocessor(cfg)
    if cfg.train_dataloader.get("batched"):
        pipeline = cfg.test_dataloader.dataset.pipeline
        dataset = Cifar100Images(data_root, pipeline=pipeline, limit=None)
        loader = BatchLoader(dataset, 24, 0, EvalTransform(32, 32), CPU)
    else:
        pipeline = [*cfg.train_dataloader.dataset.pipeline[:3], dict(type="PackInputs")]
        loader = PipelineLoader(Cifar100Images(data_root, pipeline=pipeline), 24, 0)
    batch = preprocessor(next(iter(loader)), training=True)
    assert torch.equal(batch["inputs"].mean((2, 3)).argmax(1), 2 * batch["data_samples"].labels)


def test_unaugmented_training_inputs_equal_validation_inputs(color_dataset):
    cfg = load_config("mscvit-t_pets-fast")
    preprocessor = MODELS.build({**cfg.data_preprocessor, "num_classes": 3, "augment": None})
    dataset = create_directory_dataset(color_dataset, pipeline=cfg.test_dataloader.dataset.pipeline)
    loader = BatchLoader(dataset, 8, 0, EvalTransform(110, 96), CPU, uncropped=False)
    validation_batch = preprocessor(
        {"inputs": [dataset[index]["inputs"] for index in loader.sample_indices()[0]]}
    )
    training_batch = preprocessor(next(iter(loader)), training=True)
    torch.testing.assert_close(training_batch["inputs"], validation_batch["inputs"])
