import asyncio
import threading
from types import SimpleNamespace

from .task import GenerationTask


class ScaffoldingLlm:
    def __init__(self, prototype_controller, workers):
        self.prototype_controller = prototype_controller
        self.workers = workers
        self.loop = asyncio.new_event_loop()
        self.main_loop_thread = threading.Thread(target=self._serve)
        self.main_loop_thread.start()

    def generate(self, prompt):
        return asyncio.run_coroutine_threadsafe(self._answer(prompt), self.loop).result()

    def shutdown(self):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.main_loop_thread.join()

    def _serve(self):
        self.loop.run_forever()

    async def _answer(self, prompt):
        first = GenerationTask(input_str=prompt)
        for tasks in self.prototype_controller.clone().process([first]):
            await asyncio.gather(*(self.workers[task.worker_tag].run_task(task) for task in tasks))
        output = SimpleNamespace(text=first.output_str, token_ids=first.output_tokens)
        return SimpleNamespace(outputs=[output])
