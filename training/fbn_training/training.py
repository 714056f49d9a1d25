"""A training run: from labelled photos to a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fbn_runtime.console import Progress, quietly
from fbn_runtime.data.scenes import Scenes
from fbn_runtime.errors import FbnError
from fbn_runtime.outputs import CHECKPOINT, check_output
from fbn_training.classification.training import train_classifier
from fbn_training.data.footage import find_footage
from fbn_training.distributed import ONE_PROCESS, World
from fbn_training.loop.run import Accuracy, EarlierRun, Run
from fbn_training.recipe import DetectorRecipe, Recipe


def train(
    data: Path | Mapping[str, Sequence[Path]] | Scenes,
    recipe: Recipe | DetectorRecipe,
    out: Path,
    earlier: EarlierRun | None = None,
    progress: Progress = quietly,
    world: World = ONE_PROCESS,
    unlabelled: Sequence[Path] = (),
) -> Accuracy | None:
    """Train a classifier on photos by class, or a detector on scenes with boxes, and write the checkpoint `out`.

    Goes on with an `earlier` run if there is one. The primary process gets the accuracy on the test split of `data`,
    or else on the photos held out, if any. A recipe's teacher is also distilled on `unlabelled` footage.
    """
    if earlier:
        earlier.check_recipe(recipe)
    if (footage := find_footage(unlabelled)) and not (isinstance(recipe, Recipe) and recipe.teacher):
        raise FbnError("Only a teacher can make use of unlabelled footage. Add --teacher timm:NAME.")
    check_output(out, CHECKPOINT)
    run = Run(recipe, out, earlier, progress, world, footage)
    if isinstance(recipe, Recipe) and not isinstance(data, Scenes):
        return train_classifier(data, recipe, run)
    if isinstance(recipe, DetectorRecipe) and not isinstance(data, Mapping):
        from fbn_training.detection.training import train_detector  # timm and torchvision take seconds to import

        return train_detector(data, recipe, run)
    raise FbnError("A Recipe needs photos by class, and a DetectorRecipe needs scenes with boxes.")
