from tensorrt_llm.scaffolding import Controller, GenerationTask, NativeGenerationController


class LongestController(Controller):
    """Hands on its winner through `task.result`, as upstream's older controllers do."""

    def process(self, tasks):
        tag = NativeGenerationController.WorkerTag.GENERATION
        drafts = [GenerationTask(tag, tasks[0].input_str, max_tokens=limit) for limit in (2, 5, 3)]
        yield drafts
        tasks[0].result = max(drafts, key=lambda draft: len(draft.output_tokens)).result
