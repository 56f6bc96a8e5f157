"""Hard-codes a model and a token limit that no laptop would want."""

import json
import sys

from tensorrt_llm.scaffolding import NativeGenerationController, ScaffoldingLlm, TRTLLMWorker

if __name__ == "__main__":
    worker = TRTLLMWorker.init_with_new_llm("/models/reasoner-7b")
    controller = NativeGenerationController(sampling_params={"max_tokens": 4096})
    llm = ScaffoldingLlm(controller, {NativeGenerationController.WorkerTag.GENERATION: worker})
    (output,) = llm.generate(sys.argv[1]).outputs
    llm.shutdown()
    worker.shutdown()
    print(json.dumps({"text": output.text, "token_ids": output.token_ids}))
