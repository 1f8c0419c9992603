"""SSDLite, from a camera's bytes to the boxes that survive suppression, all inside the .pte.

    lowerdeck lower examples/detector.py:detector --max-detections 20 -o detector.pte

It needs the `examples` extra. The weights are random: for real answers, give `Detector` a
`ssdlite320_mobilenet_v3_large` that is trained.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import batched_nms

SIZE = 320


class Detector(nn.Module):
    """Takes one uint8 frame, channels last, and gives boxes, scores and classes, the best first.

    torchvision picks candidates class by class, in Python. Here they are picked from all classes
    at once, which gives the first of the same detections.
    """

    def __init__(self, ssd: Any) -> None:
        super().__init__()
        self.backbone, self.head = ssd.backbone, ssd.head
        self.candidates, self.least_score = ssd.topk_candidates, ssd.score_thresh
        self.most_overlap = ssd.nms_thresh
        self.mean = nn.Buffer(torch.tensor(ssd.transform.image_mean)[:, None, None])
        self.deviation = nn.Buffer(torch.tensor(ssd.transform.image_std)[:, None, None])
        self.units = nn.Buffer(torch.tensor(ssd.box_coder.weights))
        blank = ImageList(torch.zeros(1, 3, SIZE, SIZE), [(SIZE, SIZE)])
        (anchors,) = ssd.anchor_generator(blank, list(ssd.backbone(blank.tensors).values()))
        self.centres = nn.Buffer((anchors[:, :2] + anchors[:, 2:]) / 2)
        self.sizes = nn.Buffer(anchors[:, 2:] - anchors[:, :2])

    def forward(self, frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        image = (frame.permute(0, 3, 1, 2).float() / 255 - self.mean) / self.deviation
        found = self.head(list(self.backbone(image).values()))
        moves, growth = (found["bbox_regression"][0] / self.units).chunk(2, 1)
        centres, halves = self.centres + moves * self.sizes, growth.exp() * self.sizes / 2
        boxes = torch.cat([centres - halves, centres + halves], 1).clamp(0, SIZE)
        # The first class is the background.
        chances = found["cls_logits"][0].softmax(1)[:, 1:]
        scores, best = chances.flatten().topk(self.candidates)
        boxes, classes = boxes[best // chances.shape[1]], best % chances.shape[1] + 1
        kept = batched_nms(boxes, scores, classes, self.most_overlap)
        kept = kept[scores[kept] > self.least_score]
        return boxes[kept], scores[kept], classes[kept]


def frames() -> Tensor:
    """A corner of each of four photographs."""
    from skimage import data

    photographs = data.astronaut(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]
    return torch.stack([torch.tensor(each[:SIZE, :SIZE]) for each in photographs])


@torch.no_grad()
def untrained_ssdlite() -> nn.Module:
    """Its batch norms have seen the photographs, without which every box would score alike."""
    torch.manual_seed(0)
    ssd = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None)
    layers = nn.ModuleList([ssd.backbone, ssd.head]).train()
    for norm in (each for each in layers.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    ssd.head(list(ssd.backbone(frames().permute(0, 3, 1, 2) / 127.5 - 1).values()))
    return ssd.eval()


def detector() -> tuple[nn.Module, tuple[Tensor]]:
    return Detector(untrained_ssdlite()).eval(), (frames()[:1],)
