"""The non-max suppressions, around the one function in `suppression_code`."""

from typing import Any

import numpy as np

from fusel.hlo import limits
from fusel.hlo.dtype import Array
from fusel.tf.host.definition import DATA_DEPENDENT, Context, HostKernel, int32, require


def _suppress(
    boxes: Array, scores: Array, most: int, limit: Any, least: Any, sigma: Any = 0, is_matrix: bool = False
) -> tuple[Array, Array]:
    """For each class, the numbers of the kept boxes followed by -1, and the final scores of all."""
    from fusel.tf.host.suppression_code import suppressor

    require(most >= 0, f"it cannot keep {most} boxes")
    require(is_matrix or 0 <= limit <= 1, f"the threshold of overlap is {limit}, but must be from 0 to 1")
    require(sigma >= 0, "sigma must not be negative")
    boxes, scores = np.ascontiguousarray(boxes, np.float32), np.array(scores, np.float32, order="C")
    classes, count = scores.shape
    kept, scratch = np.full((classes, min(most, count)), -1, np.int32), np.empty(2 * count, np.int64)
    inputs = boxes.ctypes.data, 4 * count * (len(boxes) > 1), is_matrix, scores.ctypes.data
    thresholds = float(limit), float(least), -0.5 / float(sigma) if sigma else 0
    suppressor()(*inputs, classes, count, kept.shape[1], *thresholds, scratch.ctypes.data, kept.ctypes.data)
    return kept, scores


def _select(
    context: Context,
    boxes: Array,
    scores: Array,
    most: Array,
    limit: Any = None,
    least: Any = -np.inf,
    sigma: Any = 0,
) -> tuple[Array, Array, Array]:
    is_matrix = context.node.op.endswith("Overlaps")
    fits = scores.ndim == 1 and boxes.shape == (len(scores), len(scores) if is_matrix else 4)
    require(fits, f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    limit = context.attr("iou_threshold", 0.5) if limit is None else limit
    [numbers], [final] = _suppress(boxes[None], scores[None], most.item(), limit, least, sigma, is_matrix)
    kept = numbers[numbers >= 0]
    results = [kept, final[kept].astype(scores.dtype)]
    if context.attr("pad_to_max_output_size", False):
        results = [np.concatenate([x, np.zeros(most.item() - len(kept), x.dtype)]) for x in results]
    return results[0], results[1], int32(len(kept))


def _combined(
    context: Context, boxes: Array, scores: Array, per_class: Array, total: Array, limit: Array, least: Array
) -> tuple[Array, ...]:
    """Each class is suppressed by itself, and each image then keeps its best boxes of any class."""
    images, count, classes = scores.shape
    fits = boxes.shape in ((images, count, 1, 4), (images, count, classes, 4))
    require(fits, f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    require(min(per_class.item(), total.item()) > 0, "the numbers of boxes to keep must be positive")
    width = (
        min(total.item(), per_class.item() * classes)
        if context.attr("pad_per_class", False)
        else total.item()
    )
    limits.check_dims((images, width))
    best_boxes, counts = np.zeros((images, width, 4), np.float32), np.zeros(images, np.int32)
    best_scores, best_classes = np.zeros((2, images, width), np.float32)
    for image in range(images):
        kept, _ = _suppress(boxes[image].swapaxes(0, 1), scores[image].T, per_class.item(), limit, least)
        kinds, numbers = np.nonzero(kept >= 0)[0], kept[kept >= 0]
        order = np.argsort(-scores[image, numbers, kinds], kind="stable")[:width]
        kinds, numbers, counts[image] = kinds[order], numbers[order], len(order)
        best_boxes[image, : len(order)] = boxes[image, numbers, kinds % boxes.shape[2]]
        best_scores[image, : len(order)], best_classes[image, : len(order)] = (
            scores[image, numbers, kinds],
            kinds,
        )
    clipped = best_boxes.clip(0, 1) if context.attr("clip_boxes", True) else best_boxes
    return clipped, best_scores, best_classes, counts


_INDICES = HostKernel(lambda *inputs: _select(*inputs)[0], DATA_DEPENDENT)
KERNELS = {
    **{f"NonMaxSuppression{version}": _INDICES for version in ("", "V2", "V3", "WithOverlaps")},
    "NonMaxSuppressionV4": HostKernel(
        lambda *inputs: _select(*inputs)[::2], DATA_DEPENDENT, ("selected_indices", "valid_outputs")
    ),
    "NonMaxSuppressionV5": HostKernel(
        _select, DATA_DEPENDENT, ("selected_indices", "selected_scores", "valid_outputs")
    ),
    "CombinedNonMaxSuppression": HostKernel(
        _combined, DATA_DEPENDENT, ("nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections")
    ),
}
