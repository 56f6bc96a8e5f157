import torch
from transformers import AutoTokenizer

from tensorrt_llm.scaffolding import Controller, NativeGenerationController


class LikelihoodController(Controller):
    """Scores the prompt as reward controllers do: a torch row for each of its own token ids."""

    def __init__(self, model_dir):
        self.tokenizer = AutoTokenizer.from_pretrained(model_dir)

    def process(self, tasks):
        (task,) = tasks
        task.worker_tag = NativeGenerationController.WorkerTag.GENERATION
        task.max_tokens, task.return_context_logits = 1, True
        yield tasks
        logits = task.context_logits
        ids = self.tokenizer.encode(task.input_str, return_tensors="pt").to(logits.device)[0]
        task.output_str = str(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).item())
