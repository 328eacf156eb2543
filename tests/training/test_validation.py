import numpy as np
import pytest
from result_helpers import MODEL
from segmentation_helpers import IMAGE, LABELS, encode_labels, make_oracle_model

from cpn.config.model_metadata import Thresholds
from cpn.distributed.communicator import Communicator
from cpn.evaluation.metrics import MatchStatistics, count_class_matches, match_objects, summarise_scores
from cpn.io.images.stack import wrap_image_array
from cpn.ops.overlaps import count_overlaps
from cpn.ops.windows import Window
from cpn.prediction.detectors.loading import load_model
from cpn.prediction.segmenter import segment_array
from cpn.training.validation import LabelledPixels, _score_image, list_candidate_thresholds, score_model
from cpn.transforms.normalisation import NormalisedPlane
from cpn.utils.errors import InputError


@pytest.mark.parametrize("uncertainty_nms", [False, True])
def test_single_pass_f1_matches_prediction_for_each_threshold(uncertainty_nms):
    model = load_model(MODEL)
    model.detector.network.uncertainty_nms = uncertainty_nms
    pixels, truth = (
        NormalisedPlane.from_image(wrap_image_array(IMAGE[:100, :130]), "cstm", None, 1).read(),
        LABELS[:100, :130].copy(),
    )
    truth[:30] = -1
    candidates = list_candidate_thresholds(model, box_confidence=True)[::2]
    ids = np.unique(truth[truth > 0])
    scores = _score_image(model, LabelledPixels(pixels, truth, (ids, 1 + ids % 2)), candidates)
    table = np.array([score.f1 for score in scores])
    assert len(np.unique(table, axis=0)) > 2
    for candidate, row, score in zip(candidates, table, scores, strict=True):
        labels = segment_array(model.with_thresholds(candidate), pixels).render_labels(Window.from_size(truth.shape))
        overlaps = count_overlaps([(truth, labels)])
        assert row == pytest.approx(summarise_scores([MatchStatistics.from_overlaps(overlaps)])["curves"]["f1"])
        true_classes, predicted_classes = 1 + overlaps.truth[:, 1] % 2, np.ones(len(overlaps.predicted), int)
        matched_pairs = overlaps.pairs[match_objects(overlaps, 0.5)]
        assert score.confusion == count_class_matches(true_classes, predicted_classes, matched_pairs)


def test_flow_decoding_is_selected_if_it_scores_best():
    model, labels = make_oracle_model().with_thresholds(Thresholds(1.0, 0.5)), LABELS[:96, :96]
    result = score_model(
        model,
        1,
        lambda _: LabelledPixels(encode_labels(labels), labels),
        list_candidate_thresholds(model, True)[:9],
        Communicator(),
    )
    assert result.thresholds.finish
    assert result.mean_f1 > 0.9


def test_skipped_images_do_not_count():
    model, examples = make_oracle_model(), [None, LabelledPixels(encode_labels(LABELS), LABELS)]
    assert score_model(model, 2, examples.__getitem__, [model.thresholds], Communicator()).image_count == 1
    with pytest.raises(InputError, match="None of the images"):
        score_model(model, 1, examples.__getitem__, [model.thresholds], Communicator())


def test_objects_across_the_seams_of_tiles_are_scored_whole():
    labels = np.zeros((64, 1900), int)
    labels[10:18, 700:1200], labels[40:48, 100:160] = 1, 2
    model = make_oracle_model(finish=True)
    candidates = [Thresholds(score, 0.5, True) for score in (0.3, 0.5)]
    scores = _score_image(model, LabelledPixels(encode_labels(labels), labels), candidates)
    assert all((score.f1 == 1).all() for score in scores)
    assert model.detector.tile_count == 4  # two cover the image, plus one centred on each fragment
