"""torchvision's Faster R-CNN, cut in two at its feature maps, with an embedding in place of its classifier."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import concat_box_prediction_layers
from torchvision.ops import FeaturePyramidNetwork, box_iou

from fbn_runtime.data.images import ImageSource
from fbn_runtime.finders.detector import OBJECT_SIDES
from fbn_runtime.head.regions import PROPOSALS, Regions
from fbn_runtime.preprocessing import Preprocessing
from fbn_training.models.activations import Activations
from fbn_training.models.pretrained import create_model
from fbn_training.models.roi_align import roi_align
from fbn_training.recipe import BACKBONES

STRIDES = (8, 16, 32)
ANCHORS = ((16, 24, 36), (54, 81, 121), (182, 273, 410))  # pixels, at each stride
CELLS = 7  # a region is pooled to so many a side
FEATURES = ("pyramid", "middle", "coarse")  # what the first graph hands to the second
CANDIDATES = 800  # the anchors that the proposals are picked from
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DetectorArchitecture:
    """`width` counts the pyramid's channels, and `hidden` those of the layers that read a region."""

    arch: str
    size: int
    width: int
    hidden: int

    def build(self, pretrained: bool = False) -> "Detector":
        return Detector(self, pretrained)


class Maps(NamedTuple):
    """At each of `STRIDES`, the backbone's own map and the pyramid's, (N, channels, size / stride, size / stride)."""

    stages: list[Tensor]
    pyramid: list[Tensor]


class Backbone(nn.Module):
    """A timm ResNet under a feature pyramid. Its stem and first stage stay as ImageNet left them."""

    body: Any
    mean: Tensor
    gain: Tensor

    def __init__(self, architecture: DetectorArchitecture, pretrained: bool) -> None:
        super().__init__()
        self.out_channels = architecture.width
        body: Any = create_model(BACKBONES[architecture.arch], pretrained, features_only=True, out_indices=(2, 3, 4))
        self.body = body
        self.pyramid = FeaturePyramidNetwork(
            body.feature_info.channels(), architecture.width, norm_layer=nn.BatchNorm2d
        )
        for part in self._frozen():
            part.requires_grad_(False)
        self.register_buffer("mean", 255 * torch.tensor(MEAN).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("gain", 1 / (255 * torch.tensor(DEVIATION).view(1, 3, 1, 1)), persistent=False)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for part in self._frozen():
            part.eval()
        return self

    def forward(self, images: Tensor) -> Maps:
        """From (N, size, size, 3), 0 to 255."""
        stages = self.body((images.float().permute(0, 3, 1, 2) - self.mean) * self.gain)
        pyramid = self.pyramid(dict(zip(map(str, STRIDES), stages, strict=True)))
        return Maps(stages, [each.float() for each in pyramid.values()])

    def _frozen(self) -> list[nn.Module]:
        return [self.body.conv1, self.body.bn1, self.body.layer1]


class Detector(nn.Module):
    """Boxes are in pixels, as left, top, right and bottom.

    Faster R-CNN's own box head knows no classes: it moves a box, and guesses its overlap with the object.
    `embedder` is a second head on the same pooled regions, so tuning it leaves every box where it was.
    """

    anchors: Tensor

    def __init__(self, architecture: DetectorArchitecture, pretrained: bool) -> None:
        super().__init__()
        inputs, size = architecture.width * CELLS**2, architecture.size
        self.architecture = architecture
        self.rcnn = FasterRCNN(
            Backbone(architecture, pretrained),
            rpn_anchor_generator=AnchorGenerator(ANCHORS, ((0.5, 1.0, 2.0),) * len(ANCHORS)),
            rpn_pre_nms_top_n_train=300,
            rpn_post_nms_top_n_train=300,
            rpn_batch_size_per_image=128,
            box_head=TwoMLPHead(inputs, architecture.hidden),
            box_predictor=FastRCNNPredictor(architecture.hidden, 1),
            box_batch_size_per_image=96,
            box_positive_fraction=0.4,
        )
        self.embedder = TwoMLPHead(inputs, architecture.hidden)
        image = ImageList(torch.empty(1, 0, size, size), [(size, size)])
        maps = [torch.empty(1, 0, size // stride, size // stride) for stride in STRIDES]
        self.register_buffer("anchors", self.rcnn.rpn.anchor_generator(image, maps)[0], persistent=False)
        self.to(memory_format=torch.channels_last)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.architecture.size, "bilinear", views=2 * len(OBJECT_SIDES))

    @property
    def tuned_weights(self) -> list[Tensor]:
        return [self.embedder.fc6.weight, self.embedder.fc7.weight]

    def pool(self, finest: Tensor, boxes: list[Tensor]) -> Tensor:
        """Each image's boxes (K, 4) to (ΣK, CELLS, CELLS, width).

        All from the pyramid's finest map, which costs little accuracy and keeps every shape in the graph fixed.
        """
        maps = finest.permute(0, 2, 3, 1).unbind()
        return torch.cat([roi_align(*each, STRIDES[0], CELLS, samples=2) for each in zip(maps, boxes, strict=True)])

    def locate(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """The logit (K,) of each region's overlap with its object, and the encoded deltas (K, 4) on to it."""
        heads = self.rcnn.roi_heads
        overlap, deltas = heads.box_predictor(heads.box_head(pooled))
        return overlap[:, 0].float(), deltas.float()

    def propose(self, images: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The first graph: from one image to proposals (K, 4) as shares of its side, objectness (K,) and `FEATURES`."""
        rpn, size = self.rcnn.rpn, self.architecture.size
        stages, pyramid = self.rcnn.backbone(images)
        logits, deltas = concat_box_prediction_layers(*rpn.head(pyramid))
        logits, best = logits[:, 0].topk(min(CANDIDATES, len(logits)))
        boxes = rpn.box_coder.decode_single(deltas[best], self.anchors[best]).clamp(0, size)
        boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + 1)], dim=1)  # or an IoU is 0 / 0
        # Unlike greedy suppression, this has fixed shapes: a box drops behind the rest if any better one covers it.
        _, kept = (logits - 100 * (box_iou(boxes, boxes).triu(1).amax(0) > rpn.nms_thresh)).topk(PROPOSALS)
        overlap, deltas = self.locate(self.pool(pyramid[0], [boxes[kept]]))
        boxes = self.rcnn.roi_heads.box_coder.decode_single(deltas, boxes[kept]).clamp(0, size)
        # The first stage's score knows only the base classes, so it counts for little.
        return boxes / size, overlap.sigmoid() * logits[kept].sigmoid().sqrt().sqrt(), [pyramid[0], *stages[1:]]

    def describe(self, features: list[Tensor], boxes: Tensor) -> Activations:
        """The fixed half of the second graph, for `boxes` (K, 4) as shares of the side.

        The maps are pooled from the pyramid. The vectors are the unit-length means of the backbone's last two maps.
        """
        pixels, stages = boxes * self.architecture.size, zip(features[1:], STRIDES[1:], strict=True)
        means = [
            roi_align(maps[0].permute(1, 2, 0), pixels, stride, 1, samples=8).flatten(1) for maps, stride in stages
        ]
        return Activations(
            self.pool(features[0], [pixels]), torch.cat([functional.normalize(m, dim=1) for m in means], 1)
        )

    def embed(self, regions: Activations) -> Tensor:
        """(K, D), of unit length. The backbone's own means still tell apart what the base classes never had to."""
        learnt = functional.normalize(self.embedder(regions.maps), dim=1)
        return functional.normalize(torch.cat([learnt, regions.vectors], dim=1), dim=1)

    @torch.inference_mode()
    def look(self, pixels: np.ndarray, boxes: np.ndarray | None) -> Regions:
        """Both graphs on arrays, as a runtime backend offers them."""
        proposals, objectness, features = self.propose(self.tensor(pixels)[None])
        if boxes is not None:
            proposals, objectness = self.tensor(boxes), torch.ones(len(boxes))
        vectors = self.embed(self.describe(features, proposals))
        return Regions(proposals.cpu().numpy(), objectness.cpu().numpy(), vectors.cpu().numpy())

    def read(self, photo: ImageSource) -> Tensor:
        """(1, size, size, 3)."""
        return self.tensor(self.preprocessing.pixels(photo))[None]

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.anchors.device)
