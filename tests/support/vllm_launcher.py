"""`vllm`'s own command line, with the model's forward pass replaced so that it needs no GPU.

Run it with the Python that `routing_peers.vllm_python` installs, whose version it depends on. The
API server, tokenizer, scheduler, prefix cache, metrics and KV events are vLLM's. Every reply
repeats one token. While the file that $HANG_WHILE names exists, the engine hangs.
"""

import os
import time
from concurrent.futures import Future

# vLLM reads these on import. Its engine is another process, which imports this file again.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)

import torch
from vllm.platforms.cpu import CpuPlatform


def _one_step_at_a_time(platform, config):
    config.scheduler_config.async_scheduling = False


CpuPlatform.check_and_update_config = classmethod(_one_step_at_a_time)

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager  # noqa: E402
from vllm.v1.executor.abstract import Executor  # noqa: E402
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402

TOKEN = 1000
WORKER_ANSWERS = {
    "determine_available_memory": [256 * 2**20],
    "get_supported_kv_cache_layouts": [["LBNHC"]],
    "get_supported_tasks": [("generate",)],
    "compile_or_warm_up_model": [],
}


class NoModel(Executor):
    def _init_executor(self):
        self.prompt_lengths = {}

    def check_health(self):
        """There are no workers to lose."""

    def get_kv_cache_layer_configs(self):
        size = self.cache_config.block_size
        layer = AttentionSpec(block_size=size, num_kv_heads=1, head_size=64, dtype=torch.float16)
        return [{"model.layers.0.attn": KVCacheLayerConfig(FullAttentionManager.config(), layer)}]

    def collective_rpc(self, method, *args, **kwargs):
        return WORKER_ANSWERS.get(method, [None])

    def execute_model(self, step, non_block=False):
        time.sleep(0.01)
        while os.path.exists(os.environ["HANG_WHILE"]):  # noqa: PTH110
            time.sleep(0.05)
        running = step.scheduled_cached_reqs
        done = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            done[new.req_id] = new.num_computed_tokens
            self.prompt_lengths[new.req_id] = len(new.prefill_token_ids or new.prompt_token_ids)
        sampled = {
            name: [TOKEN] * (done[name] + count >= self.prompt_lengths[name])
            for name, count in step.num_scheduled_tokens.items()
        }
        output = ModelRunnerOutput(req_ids=list(sampled), sampled_token_ids=list(sampled.values()))
        promise = Future()
        promise.set_result(output)
        return promise if non_block else output


Executor.get_class = staticmethod(lambda config: NoModel)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
