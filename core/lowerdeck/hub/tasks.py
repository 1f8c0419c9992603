"""The tasks that a transformers checkpoint can be lowered for, and which is its own."""

from dataclasses import dataclass
from typing import Any

from transformers.models.auto import modeling_auto

from lowerdeck.errors import InputError

EMBEDDINGS = "embeddings"


@dataclass(frozen=True)
class Task:
    kind: str  # as the auto class has it, after "AutoModel"
    table: str  # as the library's table of its classes has it, after "MODEL_"
    outputs: tuple[str, ...] = ("logits",)

    def has(self, architecture: str) -> bool:
        classes = getattr(modeling_auto, f"MODEL_{self.table}MAPPING_NAMES").values()
        return any(architecture in (x if isinstance(x, tuple) else (x,)) for x in classes)


TASKS = {
    "image-classification": Task("ForImageClassification", "FOR_IMAGE_CLASSIFICATION_"),
    "text-classification": Task("ForSequenceClassification", "FOR_SEQUENCE_CLASSIFICATION_"),
    "audio-classification": Task("ForAudioClassification", "FOR_AUDIO_CLASSIFICATION_"),
    "fill-mask": Task("ForMaskedLM", "FOR_MASKED_LM_"),
    "token-classification": Task("ForTokenClassification", "FOR_TOKEN_CLASSIFICATION_"),
    "question-answering": Task(
        "ForQuestionAnswering", "FOR_QUESTION_ANSWERING_", ("start_logits", "end_logits")
    ),
    "object-detection": Task(
        "ForObjectDetection", "FOR_OBJECT_DETECTION_", ("logits", "pred_boxes")
    ),
    "ctc": Task("ForCTC", "FOR_CTC_"),
    EMBEDDINGS: Task("", "", ()),
}
# What the hub calls them.
_OTHER_NAMES = {
    "feature-extraction": EMBEDDINGS,
    "image-feature-extraction": EMBEDDINGS,
    "sentence-similarity": EMBEDDINGS,
    "automatic-speech-recognition": "ctc",
}
_GENERATING = ("FOR_CAUSAL_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_")


def task_named(name: str) -> str:
    if (found := _OTHER_NAMES.get(name, name)) not in TASKS:
        raise InputError(f"--task must be one of {', '.join(TASKS)}, not {name!r}")
    return found


def own_task(name: str, config: Any) -> str:
    """The task of the class that the checkpoint was saved from."""
    saved_from = (config.architectures or ["a class that it does not name"])[0]
    if any(Task("", table).has(saved_from) for table in _GENERATING):
        raise InputError(f"{name} generates text: use `lowerdeck llm`, or give another --task")
    if not (found := [key for key, task in TASKS.items() if task.has(saved_from)]):
        raise InputError(f"{name} was saved from {saved_from}: give --task ({', '.join(TASKS)})")
    return found[0]
