"""The PyTorch jobs that compare.py runs. None of them knows which allocator is in use."""

import gc
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

Pass = Callable[[], list[torch.Tensor]]

RESNET_BATCHES = (32, 96, 16, 128, 64, 160, 16, 96, 32, 160, 64, 128)
LLAMA_REQUESTS = (
    (4, 2048),
    (16, 512),
    (1, 4096),
    (24, 768),
)  # Batch and prompt length.
LLAMA_NEW_TOKENS = 10
COMPILED_NEW_TOKENS = 128
GRAPHED_STEPS = 20


def resnet50() -> Pass:
    """Trains in bf16 on random images, with another batch size at each step."""
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def train() -> list[torch.Tensor]:
        losses = []
        for batch in RESNET_BATCHES:
            images = torch.randn(batch, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
            labels = torch.randint(1000, (batch,), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return [*losses, model.conv1.weight, model.fc.weight]

    return train


def graphed_training() -> Pass:
    """Replays a whole training step of the same ResNet as one graph."""
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(128, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
    labels = torch.randint(1000, (len(images),), device="cuda")

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def train() -> list[torch.Tensor]:
        losses = []
        for _ in range(GRAPHED_STEPS):
            images.normal_()
            graph.replay()
            losses.append(loss.clone())
        # This also keeps alive all that the graph reads and writes.
        momentum = optimizer.state[model.fc.weight]["momentum_buffer"]
        return [*losses, labels, momentum, model.conv1.weight, model.fc.weight]

    return train


def llama(compiled: bool = False) -> Pass:
    """Generates greedily from a Llama of 1.1 billion random weights, at several prompt shapes.

    If `compiled`, it has a static cache and decodes under torch.compile's CUDA graphs.
    """
    from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

    shape = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
    config = LlamaConfig.from_dict(shape)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if compiled:
        model.generation_config.cache_implementation = "static"
        model.generation_config.compile_config = CompileConfig(mode="reduce-overhead")
    requests = LLAMA_REQUESTS[:1] if compiled else LLAMA_REQUESTS
    new_tokens = COMPILED_NEW_TOKENS if compiled else LLAMA_NEW_TOKENS

    # cuDNN's attention compiles a kernel for each new length, which would drown all else.
    @sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    def generate() -> list[torch.Tensor]:
        results = []
        for request in requests:
            prompts = torch.randint(3, config.vocab_size, request, device="cuda")
            output = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                do_sample=False,
                min_new_tokens=new_tokens,
                max_new_tokens=new_tokens,
                pad_token_id=0,
                return_dict_in_generate=True,
                output_logits=True,
            )
            results += [output.sequences]
            # The compiler picks kernels by timing them, so only the tokens are sure to repeat.
            results += [] if compiled else [output.logits[-1]]
            del output
        return results

    return generate


MODELS: dict[str, Callable[[], Pass]] = {
    "resnet50": resnet50,
    "llama": llama,
    "graphed_training": graphed_training,
    "compiled_llama": lambda: llama(compiled=True),
}


def describe() -> dict[str, str]:
    return {
        "device": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "backend": torch.cuda.get_allocator_backend(),
    }


def run_model(name: str) -> dict[str, Any]:
    """Builds the model on an empty cache, and times two passes."""
    torch.backends.cudnn.deterministic = True
    start_afresh()
    with torch.device("cuda"):
        run_pass = MODELS[name]()
    seconds, digests = [], []
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        results = run_pass()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        digests.append(digest(results))
    stats = torch.cuda.memory_stats()
    del run_pass, results
    # Lets go of the compiler's graphs and their pool.
    torch.compiler.reset()
    start_afresh()
    return {
        "first_pass_s": seconds[0],
        "warm_pass_s": seconds[1],
        "peak_live_bytes": stats["requested_bytes.all.peak"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
        "digest": "".join(digests),
    }


def time_empty(calls: int) -> float:
    """The host's time for one torch.empty and its free, in nanoseconds."""
    start = time.perf_counter_ns()
    for _ in range(calls):
        torch.empty(4096, device="cuda")
    return (time.perf_counter_ns() - start) / calls


def run_record_stream(
    rank: int, store: str, tokens: int, all_reduces: int
) -> dict[str, Any]:
    """A GEMM, then an all-reduce on a side stream with record_stream, on two ranks of one GPU."""
    # NCCL accepts two ranks on a GPU only if it takes them for two hosts.
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
    )
    dist.init_process_group(
        "nccl",
        f"file://{store}",
        timeout=timedelta(seconds=90),
        world_size=2,
        rank=rank,
    )
    torch.manual_seed(rank)
    x = torch.randn(tokens, 2048, device="cuda", dtype=torch.bfloat16)
    weights = torch.randn(3, 2048, 4096, device="cuda", dtype=torch.bfloat16) / 64
    residual = torch.zeros(tokens, 4096, device="cuda", dtype=torch.bfloat16)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def layer(index: int) -> None:
        y = x @ weights[index % len(weights)]
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.all_reduce(y)
        y.record_stream(side)
        main.wait_stream(side)
        residual.add_(y)

    layer(0)
    start_afresh()
    resident = torch.cuda.memory_reserved()
    for index in range(all_reduces):
        layer(index)
    torch.cuda.synchronize()
    held = torch.cuda.max_memory_reserved() - resident
    dist.destroy_process_group()
    return {
        "buffer_bytes": residual.nbytes,
        "buffers_held": held / residual.nbytes,
        "digest": digest([residual]),
    }


def start_afresh() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """A hash of every bit. Results full of NaN would agree and prove nothing, so they are refused."""
    state = hashlib.sha256()
    for tensor in tensors:
        flat = tensor.detach().cpu().flatten().contiguous()
        if not flat.isfinite().all():
            raise ArithmeticError("a result is not finite")
        state.update(flat.view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]
