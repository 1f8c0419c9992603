"""torchvision's ops for detectors, against torchvision itself."""

import pytest
import torch
from torch import nn
from torchvision import ops as vision

import lowerdeck
from lowerdeck import InputError, VerificationError
from lowerdeck.suite.cases.tools import Lambda
from lowerdeck.verify.picked_rows import judge_as_set
from toolkit import assert_matches, final_graph, lowered_and_verified, target_or_skip


def scene(count, seed=0):
    dice = torch.Generator().manual_seed(seed)
    corners, sizes = torch.randint(20, (2, count, 2), generator=dice).float()
    return torch.cat([corners, corners + sizes], 1), torch.rand(count, generator=dice)


def suppression(threshold=0.3):
    return Lambda(lambda boxes, scores: vision.nms(boxes, scores, threshold))


def test_suppression_is_exact():
    lowered, (boxes, scores) = lowerdeck.lower(suppression(), scene(50)), scene(50)
    overlap_of_just_that = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]]).repeat(25, 1)
    hard = [
        (boxes, (scores * 4).round()),
        (boxes, scores.where(scores > 0.5, -torch.inf)),
        (boxes[:1].repeat(50, 1), scores),
        (boxes * 0, scores),
        (overlap_of_just_that, scores),
    ]
    for inputs in [*hard, *(scene(50, seed) for seed in range(20))]:
        assert torch.equal(*lowered.run(*inputs), vision.nms(*inputs, 0.3))


def test_graph_does_not_grow_with_the_boxes():
    few, many = (lowerdeck.lower(suppression(), scene(count)) for count in (10, 5000))
    assert len(final_graph(few).graph.nodes) == len(final_graph(many).graph.nodes)


def test_max_detections_keeps_the_best_and_leaves_the_program_alone():
    inputs = scene(50)
    program, every = torch.export.export(suppression(), inputs), vision.nms(*inputs, 0.3)
    cut = lowerdeck.lower(program, max_detections=4)
    cut.verify()
    assert len(every) > 4 and torch.equal(*cut.run(*inputs), every[:4])
    assert torch.equal(*lowerdeck.lower(program).run(*inputs), every)


@pytest.mark.parametrize("most", [0, 2.5, True])
def test_max_detections_is_a_count(most):
    with pytest.raises(InputError, match="max_detections must be a whole number"):
        lowerdeck.lower(suppression(), scene(5), max_detections=most)


@pytest.mark.parametrize(
    "pick",
    [lambda x, mask: x[mask], torch.masked_select, lambda x, mask: x[mask.nonzero()[:, 0]]],
    ids=["index", "masked_select", "nonzero"],
)
def test_a_threshold_after_suppression(pick):
    def forward(boxes, scores):
        kept = vision.nms(boxes, scores, 0.3)
        return boxes[pick(kept, scores[kept] > scores.mean())]

    model, inputs = Lambda(forward), scene(30)
    lowered = lowerdeck.lower(model, inputs)
    assert torch.equal(lowered.run(*inputs)[0], model(*inputs))
    assert sum(lowered.report.arena_bytes) < 10_000


def test_classes_of_many_boxes_after_a_threshold():
    """torchvision's own `batched_nms` does not export with so many, nor with an unknown number."""

    def detect(boxes, scores, labels):
        with torch.no_grad():
            sure = scores > 0.1
            boxes, labels = boxes[sure], labels[sure]
            best = vision.batched_nms(boxes, scores[sure], labels, 0.3)[:200]
            return boxes[best], labels[best]

    code, (boxes, scores) = vision.batched_nms.__code__, scene(1300)
    boxes, labels = boxes - 15, torch.arange(1300) % 7
    lowered = lowerdeck.lower(Lambda(detect), (boxes, scores, labels))
    assert vision.batched_nms.__code__ is code
    for each in (scores, scores * 0):
        assert_matches(lowered.run(boxes, each, labels), detect(boxes, each, labels))


@pytest.mark.parametrize("ratio", [2, -1])
def test_regions_of_an_unknown_number(ratio):
    def classify(image, boxes, scores, head):
        regions = vision.roi_align(image, [boxes[scores > 0.5]], 3, 0.3, ratio, aligned=True)
        return head(regions.flatten(1))

    model, image = Lambda(classify, head=nn.Linear(36, 2)), torch.randn(1, 4, 9, 11)
    boxes, scores = scene(12)
    lowered = lowerdeck.lower(model, (image, boxes, scores))
    for each in (scores, scores * 0):
        assert_matches(lowered.run(image, boxes, each), model(image, boxes, each))


def test_deformable_convolution_has_exact_positions_beside_an_npu():
    conv = vision.DeformConv2d(4, 8, 3, padding=1)
    x, moves = torch.randn(1, 4, 6, 200), torch.randn(1, 18, 6, 200)
    lowered = lowered_and_verified(conv, x, moves, target=target_or_skip("tosa-int8"))
    assert lowered.report.partitions
    assert_matches(lowered.run(x, moves), conv(x, moves), db=28)


def detector(x, head):
    rows = head(x).sigmoid()
    boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1)
    return boxes[vision.nms(boxes, rows[:, 4], 0.5)]


def test_verify_allows_other_picks_only_as_far_as_rounding_explains():
    torch.manual_seed(0)
    model, x = Lambda(detector, head=nn.Linear(8, 5)), torch.randn(60, 8)
    lowered = lowered_and_verified(model, x, target="xnnpack-int8")

    class Shifted:
        def run(self, method, inputs):
            return [each + 0.3 for each in lowered._load().run(method, inputs)]

    with pytest.raises(VerificationError):
        lowered._running_on(Shifted).verify()


def test_rows_as_a_set():
    rows = torch.arange(40.0).reshape(10, 4)
    steady, changing = [rows + 0.01, rows - 0.01], [rows[1:], rows + 0.01]
    assert judge_as_set(0, rows[:-1], rows, rows, changing)
    assert not judge_as_set(0, rows[:-1], rows, rows, steady)
    assert not judge_as_set(0, rows.flip(0), rows, rows, steady)
    assert not judge_as_set(0, rows[:5], rows, rows, changing)
    # Without a quantized reference, runs that agree with the program excuse nothing.
    assert not judge_as_set(0, rows[:5], rows, None, [rows[:5], rows[:5] + 0.01])
