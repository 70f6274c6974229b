"""The part of the readout that answers questions."""

from jaxtyping import Float
from torch import Tensor, nn

from gevlm.models.pointer.answer_vocabulary import AnswerVocabulary
from gevlm.models.pointer.answering.classifier import AnswerClassifier, SpeakerPoses
from gevlm.models.pointer.answering.encoders import EncodedObjects, PhraseEmbedder, SharedEncoder
from gevlm.models.pointer.answering.localizer import SpeakerLocalizer, compute_cell_centers
from gevlm.models.pointer.answering.loss import QuestionLoss, compute_answer_loss, compute_position_loss
from gevlm.models.pointer.inputs import SceneInputs
from gevlm.models.pointer.pair_features import PairGeometry
from gevlm.models.pointer.question_inputs import PosedTextInputs, QuestionBatch


class AnsweringHead(nn.Module):
    """Its attribute names are tensor names of a saved model."""

    def __init__(self, vocabulary: AnswerVocabulary, backbone_hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.encoder = SharedEncoder(backbone_hidden_size, dropout)
        self.classifier = AnswerClassifier(vocabulary, dropout)
        self.localizer = SpeakerLocalizer()

    def forward(
        self, scene: SceneInputs[Tensor], pairs: PairGeometry, batch: QuestionBatch[Tensor], embed: PhraseEmbedder
    ) -> QuestionLoss:
        """Return the sum of the losses of the questions and the situations in `batch`."""
        objects = self.encoder.encode_objects(scene, embed)
        questions = self.encoder.encode_texts(batch.questions, objects, embed)
        poses = SpeakerPoses(batch.questions.headings, batch.questions.positions)
        output = self.classifier(poses, questions, objects, pairs)
        loss = compute_answer_loss(self.classifier, output, batch.answers)
        if not len(batch.situations.headings):
            return loss
        cell_centers, cell_log_probs = self.locate_speakers(scene, batch.situations, objects, embed)
        return loss + compute_position_loss(cell_log_probs, cell_centers, batch.situations.positions)

    def locate_speakers(
        self,
        scene: SceneInputs[Tensor],
        situations: PosedTextInputs[Tensor],
        objects: EncodedObjects,
        embed: PhraseEmbedder,
    ) -> tuple[Float[Tensor, "cells 2"], Float[Tensor, "situations cells"]]:
        """Return the centers of the grid's cells, and the log-probability that each speaker is in each cell."""
        texts = self.encoder.encode_texts(situations, objects, embed)
        cell_centers = compute_cell_centers(scene.half_extent)
        return cell_centers, self.localizer(texts, situations.headings, objects, cell_centers)
