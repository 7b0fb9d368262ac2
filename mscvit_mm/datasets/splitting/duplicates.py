"""Near-duplicate detection that is robust to re-encoding, resizing, flips, rotation and exposure.

An image's perceptual hash has 1,024 bits: the signs of fixed random projections of its band-pass
filtered thumbnail. Each projection is included in all eight dihedral transforms, so a flip or a
90-degree rotation of the image only permutes the hash's 64-bit words.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

THUMBNAIL_SIZE = 32
_PROJECTION_COUNT = 128
_WORD_COUNT = 8 * _PROJECTION_COUNT // 64
# The cells of an 8 x 8 grid form ten orbits: sets that each dihedral transform maps to themselves.
_ORBIT_IDS = np.sort(np.abs(np.mgrid[:8, :8] - 3.5), axis=0).reshape(2, -1).T @ [10, 1]
_ORBIT_MASKS = _ORBIT_IDS[:, None] == np.unique(_ORBIT_IDS)
_ORBIT_WEIGHTS = _ORBIT_MASKS / _ORBIT_MASKS.sum(0)
# What a checkpoint stores per image: hashes of its exact pixels and of its label, its perceptual
# hash ("digest"), and its mean brightness in each orbit ("tones").
FINGERPRINT_DTYPE = np.dtype(
    [("pixels", "<u8"), ("label", "<u4"), ("digest", "<u8", _WORD_COUNT), ("tones", "<f2", 10)]
)
# A pair's distance is compared with each image's distance to its neighbor of this rank.
_KNN_RANK = 32
_CANDIDATE_PAIR_BUDGET, _MIN_CANDIDATE_COUNT = 10**6, 48
_CLUSTER_SIZE, _CLUSTERS_PER_IMAGE = 500, 3
_CHUNK_SIZE = 4096
# An image's hash is distinctive if its neighbor of rank `_KNN_RANK` is further away than this.
_MIN_DISTINCT_SCALE, _MIN_CLIP_LENGTH = 0.6, 8
# A chain of similar images that is more of its class than this is cut into blocks.
_MAX_CLASS_FRACTION, _BLOCKS_PER_CLASS = 0.75, 10


def _apply_dihedral_transforms(grids: np.ndarray) -> np.ndarray:
    """Stack the eight rotations and flips of (..., H, W) `grids` on a new first axis."""
    reflections = (grids, grids.swapaxes(-1, -2))
    return np.stack([np.rot90(grid, k, (-2, -1)) for grid in reflections for k in range(4)])


@functools.cache
def _get_projection_matrix() -> torch.Tensor:
    shape = (_PROJECTION_COUNT, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    projections = _apply_dihedral_transforms(np.random.RandomState(0).standard_normal(shape))
    return torch.tensor(projections.reshape(8 * _PROJECTION_COUNT, -1), dtype=torch.float32)


def _compute_word_permutations() -> np.ndarray:
    """Return the (8, words) permutations that the dihedral transforms apply to a hash."""
    grids = _apply_dihedral_transforms(np.arange(4).reshape(2, 2))
    index_by_grid = {grid.tobytes(): index for index, grid in enumerate(grids)}
    permutations = [
        [index_by_grid[grid.tobytes()] for grid in transformed_grids]
        for transformed_grids in _apply_dihedral_transforms(grids)
    ]
    return np.arange(_WORD_COUNT).reshape(8, -1)[permutations].reshape(8, _WORD_COUNT)


def compute_perceptual_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Compute the perceptual hash of each thumbnail.

    Args:
        thumbnails: (N, 32, 32) grayscale images.

    Returns:
        An (N, words) uint64 array. The hash of a constant image is zero.
    """
    hashes = np.zeros((len(thumbnails), _WORD_COUNT), "<u8")
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        chunk = thumbnails[start : start + _CHUNK_SIZE].astype(np.float32)
        band_pass = gaussian_filter(chunk, (0, 0.6, 0.6)) - gaussian_filter(chunk, (0, 1.2, 1.2))
        threshold = 0.1 * np.abs(band_pass).mean((1, 2), keepdims=True) + 1e-3
        # Use only the signs, so that a strong edge that two images share cannot dominate.
        signs = torch.from_numpy(np.sign(band_pass) * (np.abs(band_pass) > threshold)).flatten(1)
        bits = (signs @ _get_projection_matrix().T > 0).numpy()
        hashes[start : start + _CHUNK_SIZE] = np.packbits(bits, axis=1).view("<u8")
    return hashes


def compute_tone_statistics(thumbnails: np.ndarray) -> np.ndarray:
    """Compute brightness statistics that are invariant to flips and 90-degree rotations.

    Args:
        thumbnails: (N, 32, 32) grayscale images.

    Returns:
        The (N, 10) mean brightness in each orbit of an 8 x 8 grid.
    """
    cell_means = thumbnails.reshape(-1, 8, THUMBNAIL_SIZE // 8, 8, THUMBNAIL_SIZE // 8).mean(
        (2, 4), np.float32
    )
    return cell_means.reshape(-1, 64) @ _ORBIT_WEIGHTS


def _find_candidates(hashes: np.ndarray) -> np.ndarray:
    """Return the (N, K) indices of approximate nearest neighbors, padded with -1.

    The search uses the dihedral-invariant part of each hash. A large set is searched in overlapping
    k-means clusters, so that the time is linear in N instead of quadratic.
    """
    count = len(hashes)
    candidate_count = min(count, max(_MIN_CANDIDATE_COUNT, _CANDIDATE_PAIR_BUDGET // count))
    bits = np.unpackbits(hashes.view(np.uint8), axis=1).reshape(count, 8, -1)
    points = torch.from_numpy(bits.sum(1, dtype=np.float32))
    points = torch.nn.functional.normalize(points - points.mean(0))
    if count <= 20 * _CLUSTER_SIZE:
        return torch.cat(
            [(chunk @ points.T).topk(candidate_count)[1] for chunk in points.split(_CLUSTER_SIZE)]
        ).numpy()
    centroids = points[np.random.RandomState(0).permutation(count)[: count // _CLUSTER_SIZE]]
    for _ in range(3):  # Lloyd's iterations, which balance the cluster sizes.
        nearest_clusters = torch.cat(
            [
                (chunk @ centroids.T).topk(_CLUSTERS_PER_IMAGE)[1]
                for chunk in points.split(_CHUNK_SIZE)
            ]
        )
        sums = torch.zeros_like(centroids).index_add_(0, nearest_clusters[:, 0], points)
        centroids = torch.nn.functional.normalize(sums)
    candidates = torch.full((count, candidate_count), -1)
    for cluster in range(len(centroids)):
        members = (nearest_clusters == cluster).any(1).nonzero()[:, 0]
        for queries in (nearest_clusters[:, 0] == cluster).nonzero()[:, 0].split(_CLUSTER_SIZE):
            similarities = points[queries] @ points[members].T
            top_indices = similarities.topk(min(candidate_count, len(members)))[1]
            candidates[queries, : top_indices.shape[1]] = members[top_indices]
    return candidates.numpy()


def _compute_distances(hashes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return 1 - correlation with each of the `candidates`, at the best dihedral transform."""
    hamming_distances, permutations = np.zeros(candidates.shape), _compute_word_permutations()
    chunk_size = max(1, 2**13 // candidates.shape[1])
    for start in range(0, len(hashes), chunk_size):
        rows = slice(start, start + chunk_size)
        query_hashes, key_indices = hashes[rows], candidates[rows]
        queries = query_hashes.take(permutations, 1).transpose(2, 0, 1)  # (words, n, 8)
        keys = np.ascontiguousarray(hashes.take(key_indices, 0).transpose(2, 0, 1))
        differences = queries[..., None] ^ keys[:, :, None]
        hamming_distances[rows] = np.bitwise_count(differences).sum(0, dtype=np.uint16).min(1)
    return 1 - np.cos(np.pi * hamming_distances / (64 * _WORD_COUNT))


def find_connected_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Find the connected components of an undirected graph.

    Args:
        node_count: The number of nodes.
        edges: A (2, E) array of node indices.

    Returns:
        The component ID of each node.
    """
    adjacency = coo_matrix(
        (np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count, node_count)
    )
    return connected_components(adjacency, directed=False)[1]


def find_equal_key_pairs(keys: np.ndarray) -> np.ndarray:
    """Pair each index with the first index that has an equal key.

    Args:
        keys: An array of N keys.

    Returns:
        A (2, N) array of edges for `find_connected_components`.
    """
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(keys)), first_indices[inverse]])


def _refine_edges(
    distances: np.ndarray,
    thresholds: np.ndarray,
    local_scale: np.ndarray,
    candidates: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    """Return the (2, N) matches, with clips reconnected and masses of look-alikes dissolved."""
    is_match = distances < thresholds
    rows, columns = np.nonzero(is_match)
    groups = find_connected_components(len(labels), np.stack([rows, candidates[rows, columns]]))
    sizes = np.bincount(groups)[groups]
    # One fast movement must not cut a clip in two, so its frames match at a looser threshold.
    is_distinct = local_scale > _MIN_DISTINCT_SCALE
    is_match |= is_distinct & (sizes[:, None] >= _MIN_CLIP_LENGTH) & (distances < 0.7 * local_scale)
    # A large, dense group of several classes is a kind of image, such as one type of solar cell.
    _, inverse, counts = np.unique(
        groups * len(labels) + labels, return_inverse=True, return_counts=True
    )
    is_majority = counts[inverse] > 0.9 * sizes
    is_mixed = ~np.isin(groups, groups[is_majority])
    is_large = sizes > max(2 * _KNN_RANK, len(labels) / 10)
    is_match &= is_distinct | ~(is_mixed & is_large)[:, None]
    rows, columns = np.nonzero(is_match)
    return np.stack([rows, candidates[rows, columns]])


def _cut_long_chains(pairs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Cut each group that prevents a split, such as a single clip, into contiguous blocks."""
    count = len(labels)
    groups, class_sizes = find_connected_components(count, pairs), np.bincount(labels)[labels]
    _, inverse, sizes = np.unique(groups * count + labels, return_inverse=True, return_counts=True)
    is_large = (sizes[inverse] >= 5) & (sizes[inverse] > _MAX_CLASS_FRACTION * class_sizes)
    is_large = np.isin(groups, groups[is_large])
    if not is_large.any():
        return pairs
    edges = np.hstack([pairs, pairs[::-1]])
    graph = coo_matrix((np.ones(edges.shape[1], bool), tuple(edges)), shape=(count, count))
    # This order follows a chain from one end to the other.
    order = reverse_cuthill_mckee(graph.tocsr(), symmetric_mode=True)
    order = order[is_large[order]]
    blocks = np.zeros(count, int)
    blocks[order] = np.cumsum(_BLOCKS_PER_CLASS / class_sizes[order])
    first_blocks, second_blocks = blocks[pairs]
    return pairs[:, first_blocks == second_blocks]


@dataclass
class DuplicateGroups:
    """The result of `find_duplicates`, with one element per image in each array.

    Attributes:
        certain: Group IDs at a threshold that is strict enough to exclude an image from training.
        likely: Group IDs at a looser threshold, used to assign a group to a single split, where a
            false positive costs little.
        indistinguishable: Whether the image's class is so uniform that only exact duplicates can
            be detected.
    """

    certain: np.ndarray
    likely: np.ndarray
    indistinguishable: np.ndarray


def find_duplicates(fingerprints: np.ndarray) -> DuplicateGroups:
    """Group exact duplicates and near-duplicates.

    Args:
        fingerprints: An array of `FINGERPRINT_DTYPE`.

    Returns:
        The groups of each image.
    """
    count, labels = len(fingerprints), np.unique(fingerprints["label"], return_inverse=True)[1]
    exact_pairs = find_equal_key_pairs(fingerprints["pixels"])
    # Search one image of each set of exact duplicates, and skip constant images.
    indices = np.flatnonzero((exact_pairs[0] == exact_pairs[1]) & fingerprints["digest"].any(1))
    certain_pairs = likely_pairs = np.zeros((2, 0), int)
    if len(indices) > 1:
        hashes = fingerprints["digest"].take(indices, 0)
        candidates = _find_candidates(hashes)
        distances = _compute_distances(hashes, candidates)
        is_self = candidates == np.arange(len(indices))[:, None]
        distances[is_self | (candidates < 0)] = np.inf
        # In a dense neighborhood, such as solar cells, only a much closer match is a duplicate.
        rank = min(_KNN_RANK, len(indices) * 2 // 3) - 1
        knn_distance = np.partition(distances, rank, axis=1)[:, rank].clip(max=0.9)
        query_scale, candidate_scale = knn_distance[:, None], knn_distance[candidates]
        local_scale = np.minimum(query_scale, candidate_scale)
        # The constants were fitted on photos, solar cells and digits with known duplicates.
        thresholds = np.maximum(np.maximum(0.5, 0.62 * local_scale) * local_scale, 0.1)
        matches = np.nonzero(distances < thresholds)
        edges = np.stack([matches[0], candidates[matches]])
        likely_pairs = indices[edges]
        # Two cells of one solar module can be as close as duplicates, but differ in brightness.
        same_tones = np.ptp(fingerprints["tones"][likely_pairs], axis=0).max(1, initial=0) < 0.6
        is_certain = same_tones | (distances[matches] < 0.73 * local_scale[matches] ** 5)
        certain_pairs = likely_pairs[:, is_certain]
        edges = _refine_edges(distances, thresholds, local_scale, candidates, labels[indices])
        likely_pairs = indices[edges]

    def drop_oversized_groups(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs outside oversized groups, and a mask of the images inside them.

        Similar images can chain into a group that covers most of a class, which prevents a split.
        """
        groups = find_connected_components(count, np.hstack([exact_pairs, pairs]))
        _, inverse, sizes = np.unique(
            groups * count + labels, return_inverse=True, return_counts=True
        )
        covers_class = (sizes[inverse] >= 5) & (sizes[inverse] > 0.8 * np.bincount(labels)[labels])
        covers_class &= fingerprints["label"] != 0  # 0 is the hash of an unlabeled image's label.
        is_oversized = np.isin(groups, groups[covers_class])
        is_kept = ~is_oversized.take(pairs[0])
        return pairs[:, is_kept], is_oversized

    certain_pairs, indistinguishable = drop_oversized_groups(certain_pairs)
    likely_pairs = _cut_long_chains(np.hstack([certain_pairs, likely_pairs]), labels)
    return DuplicateGroups(
        find_connected_components(count, np.hstack([exact_pairs, certain_pairs])),
        find_connected_components(count, np.hstack([exact_pairs, certain_pairs, likely_pairs])),
        indistinguishable & (np.bincount(exact_pairs[1], minlength=count)[exact_pairs[1]] == 1),
    )
