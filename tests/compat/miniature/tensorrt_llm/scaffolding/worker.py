from tensorrt_llm import LLM
from tensorrt_llm.executor import GenerationExecutor, GenerationResult
from tensorrt_llm.llmapi.llm_args import KvCacheConfig, SchedulerConfig
from tensorrt_llm.sampling_params import SamplingParams

from .task import StreamGenerationTask, TaskStatus

ExecutorCls = GenerationExecutor


class TRTLLMWorker:
    def __init__(self, llm, tokenizer):
        self.llm = llm
        self.tokenizer = tokenizer

    @classmethod
    def init_with_new_llm(cls, model_dir, tokenizer=None):
        gpu_options = {
            "kv_cache_config": KvCacheConfig(free_gpu_memory_fraction=0.9),
            "scheduler_config": SchedulerConfig(),
            "disable_overlap_scheduler": False,
        }
        return cls(LLM(model_dir, tokenizer=tokenizer, max_batch_size=32, **gpu_options), tokenizer)

    async def run_task(self, task):
        if isinstance(task, StreamGenerationTask):
            await self._step(task)
        else:
            _fill(task, await self._start(task, streaming=False))
        return TaskStatus.SUCCESS

    def shutdown(self):
        self.llm.shutdown()

    def _start(self, task, streaming):
        params = SamplingParams(
            max_tokens=task.max_tokens,
            temperature=task.temperature,
            logprobs=task.num_logprobs,
            ignore_eos=task.ignore_eos,
            return_context_logits=task.return_context_logits,
        )
        return self.llm.generate_async(task.input_str, sampling_params=params, streaming=streaming)

    async def _step(self, task):
        handle = task.request_handle = task.request_handle or self._start(task, streaming=True)
        if task.cancel_flag:
            handle.abort()
        else:
            for _ in range(task.streaming_step):
                if not handle._done:
                    await handle._aresult_step()
            _fill(task, handle)
        task.end_flag = task.cancel_flag or handle._done


def _fill(task, result: GenerationResult):
    (output,) = result.outputs
    task.output_str, task.output_tokens = output.text, output.token_ids
    task.logprobs, task.context_logits = output.logprobs, result.context_logits
