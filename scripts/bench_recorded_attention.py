"""Times prefill attention beside FA3 on the queries, keys and values that a real model makes, for every fifth layer.

Usage: python scripts/bench_recorded_attention.py [MODEL]
"""

import sys
from typing import Any

import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer

from fastbackend.bench.attention import bench_batch
from fastbackend.bench.batch import PAGE_SIZE, AttentionCase, Batch
from fastbackend.bench.measure import OURS
from fastbackend.bench.pool import Pool
from fastbackend.compare.accuracy import sample_text

REQUESTS, TOKENS = 4, 4096


@torch.inference_mode()
def main(location: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    layers = []

    def record(module: Any, *qkv_and_mask: Any, **options: Any) -> Any:
        layers.append([part.transpose(1, 2).flatten(0, 1) for part in qkv_and_mask[:3]])
        return AttentionInterface()["sdpa"](module, *qkv_and_mask, **options)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(location, dtype=torch.bfloat16, attn_implementation="record").cuda()
    text = AutoTokenizer.from_pretrained(location).encode(sample_text())
    model(torch.tensor([text[500 * request :][:TOKENS] for request in range(REQUESTS)]).cuda())

    q, k, _ = layers[0]
    batch = Batch(AttentionCase.parse(f"{REQUESTS}x{TOKENS}/{TOKENS}", q.shape[1], *k.shape[1:]), Pool(1))
    for layer in range(0, len(layers), 5):
        q, k, v = layers[layer]
        batch.q.copy_(q)
        batch.caches[:, batch.page_ids] = torch.cat([k, v], -1).unflatten(0, (-1, PAGE_SIZE))
        result = bench_batch(batch, ["fa3"])
        print(f"layer {layer}: {result.measurements[OURS]}, ratio {result.ratio('fa3')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
