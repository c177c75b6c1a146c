"""The sizes of popular models, and of one tensor-parallel rank's layers."""

from typing import NamedTuple

from fastbackend.bench.experts_inputs import LayerShape
from fastbackend.bench.shapes import Shape

_VOCABULARY_PADDING = 64
_MOST_EXPERT_WEIGHTS = 3 << 29  # of a layer on one rank. With more, the whole model would not fit on its GPUs


class Decoder(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # the width of the dense or shared MLP, or 0
    vocabulary: int
    experts: tuple[int, int, int] | None = None  # their width, their number, and how many a token takes
    masks: tuple[str, ...] = ("",)  # of its kinds of layer, as options of an attention case
    image: int | None = None  # tokens of an image, which see each other
    qkv_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False  # doubles the queries' projection

    def ranks(self) -> list[int]:
        """The tensor-parallel sizes that it is served at."""
        most = 8 if self.hidden >= 4096 or self.experts else 2
        return [
            tp
            for tp in (1, 2, 4, 8)
            if tp <= most and self.heads % tp == 0 and not (self.kv_heads % tp and tp % self.kv_heads)
        ]

    def heads_of(self, tp: int) -> tuple[int, int, int]:
        return self.heads // tp, max(1, self.kv_heads // tp), self.head_size

    def linear_layers(self, tp: int) -> dict[str, Shape]:
        heads, kv_heads, size = self.heads_of(tp)
        layers = {
            "qkv": Shape(((1 + self.output_gate) * heads + 2 * kv_heads) * size, self.hidden),
            "o": Shape(self.hidden, heads * size),
        }
        if width := self.mlp // tp:
            layers |= {"gate_up": Shape(2 * width, self.hidden, gated=True), "down": Shape(self.hidden, width)}
        return layers

    def lm_head(self, tp: int) -> Shape:
        return Shape(-(-self.vocabulary // _VOCABULARY_PADDING) * _VOCABULARY_PADDING // tp, self.hidden)

    def experts_layer(self, tp: int) -> LayerShape | None:
        if not self.experts:
            return None
        width, count, k = self.experts
        width = -(-width // tp // 64) * 64  # Engines pad gpt-oss's 2880.
        return (
            LayerShape(self.hidden, width, count, k)
            if 3 * self.hidden * width * count <= _MOST_EXPERT_WEIGHTS
            else None
        )


class Encoder(NamedTuple):
    heads: int
    head_size: int
    lengths: tuple[int, int]  # the least and most tokens of a text or an image
    masks: tuple[str, ...] = ("",)


_GEMMA_2, _GEMMA_3 = ("@cap50", "@cap50@window4096"), ("", "@window1024")
_GPT_OSS = "@sinks", "@sinks@window128"

DECODERS = {
    # From each model's config.json.
    "Llama-2-13B": Decoder(5120, 40, 40, 128, 13824, 32000),
    "Llama-3.2-1B": Decoder(2048, 32, 8, 64, 8192, 128256),
    "Llama-3.2-3B": Decoder(3072, 24, 8, 128, 8192, 128256),
    "Llama-3.1-8B": Decoder(4096, 32, 8, 128, 14336, 128256),
    "Llama-3.1-70B": Decoder(8192, 64, 8, 128, 28672, 128256),
    "Llama-4-Scout": Decoder(5120, 40, 8, 128, 8192, 202048, (8192, 16, 1), ("", "@chunk8192")),
    "Mistral-7B-v0.3": Decoder(4096, 32, 8, 128, 14336, 32768),
    "Devstral-Small-2-24B": Decoder(5120, 32, 8, 128, 32768, 131072),
    "Mixtral-8x7B": Decoder(4096, 32, 8, 128, 0, 32000, (14336, 8, 2)),
    "Qwen2.5-7B": Decoder(3584, 28, 4, 128, 18944, 152064, qkv_bias=True),
    "Qwen2.5-32B": Decoder(5120, 40, 8, 128, 27648, 152064, qkv_bias=True),
    "Qwen3-Embedding-0.6B": Decoder(1024, 16, 8, 128, 3072, 151669, qk_norm=True),
    "Qwen3-VL-4B": Decoder(2560, 32, 8, 128, 9728, 151936, qk_norm=True),
    "Qwen3-8B": Decoder(4096, 32, 8, 128, 12288, 151936, qk_norm=True),
    "Qwen3-32B": Decoder(5120, 64, 8, 128, 25600, 151936, qk_norm=True),
    "Qwen3-VL-235B-A22B": Decoder(4096, 64, 4, 128, 0, 151936, (1536, 128, 8), qk_norm=True),
    "Qwen3.5-27B": Decoder(5120, 24, 4, 256, 17408, 248320, qk_norm=True, output_gate=True),
    "Phi-4": Decoder(5120, 40, 10, 128, 17920, 100352),
    "gpt-oss-20b": Decoder(2880, 64, 8, 64, 0, 201088, (2880, 32, 4), _GPT_OSS, qkv_bias=True),
    # From the configs of Gemma's PyTorch implementation.
    "Gemma-2-9B": Decoder(3584, 16, 8, 256, 14336, 256000, masks=_GEMMA_2),
    "Gemma-3-4B": Decoder(2560, 8, 4, 256, 10240, 262144, masks=_GEMMA_3, image=256, qk_norm=True),
    "Gemma-3-12B": Decoder(3840, 16, 8, 256, 15360, 262144, masks=_GEMMA_3, image=256, qk_norm=True),
    # From the defaults of Transformers' config classes.
    "Phi-3-mini": Decoder(3072, 32, 32, 96, 8192, 32064),
    "Qwen3-30B-A3B": Decoder(2048, 32, 4, 128, 0, 151936, (768, 128, 8), qk_norm=True),
    "Qwen3.5-35B-A3B": Decoder(2048, 16, 2, 256, 512, 248320, (512, 256, 8), qk_norm=True, output_gate=True),
    "MiniMax-M2": Decoder(3072, 48, 8, 128, 0, 200064, (1536, 256, 8)),
}

# From the defaults of Transformers' config classes.
ENCODERS = {
    "BERT-base": Encoder(12, 64, (16, 512)),
    "ModernBERT-base": Encoder(12, 64, (16, 8192), ("", "@window65")),
    "Qwen2-VL's tower": Encoder(16, 80, (256, 8192)),
    "Qwen3-VL's tower": Encoder(16, 72, (256, 8192)),
}
