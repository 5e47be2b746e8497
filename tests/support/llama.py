"""A tiny Llama with random weights and a tokenizer of bytes, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, LAYERS = 64, 4
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_model(folder):
    tokens = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    shapes = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ["gate", "up", "down"]}
    shapes |= {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}
    shapes = {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (len(tokens), WIDTH), "norm": WIDTH}
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}.weight": random.normal("norm" in name, 0.02, shape).astype("f2")
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    vocabulary = {token: number for number, token in enumerate(tokens)}
    files = {
        "config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_attention_heads": 4,
            "num_hidden_layers": LAYERS,
            "vocab_size": len(tokens),
            "tie_word_embeddings": True,
            "eos_token_id": 0,
        },
        "tokenizer": {
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
            "decoder": {"type": "ByteFallback"},
        },
        "tokenizer_config": {
            "tokenizer_class": "TokenizersBackend",
            "eos_token": "</s>",
            "chat_template": TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
