"""Continues a text with GPT-2's published weights, fetched from Hugging Face by name or read from a folder.

pip install 'autodiff-dispatch[examples]'
python examples/gpt2_generate.py "The lighthouse keeper" --model distilbert/distilgpt2
"""

import argparse
import json
from pathlib import Path

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn


def file_of(model, name):
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


class GPT2(nn.Module):
    """Reads one token a call. Its cache of keys and values has a fixed length, so every call has the same shapes."""

    def __init__(self, config, weights, length):
        super().__init__()
        self.heads, self.epsilon, width = config["n_head"], config["layer_norm_epsilon"], config["n_embd"]
        self.weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
        self.device = self.weights["wte.weight"].device
        shape = (self.heads, length, width // self.heads)
        self.cache = [[ad.zeros(shape, device=self.device) for _ in range(2)] for _ in range(config["n_layer"])]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]  # stored as (in, out)

    def norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], self.epsilon)

    def forward(self, token, position):
        """The scores of every token that could come next. Both arguments have shape (1,)."""
        x = self.weights["wte.weight"][token] + self.weights["wpe.weight"][position]
        for n, (keys, values) in enumerate(self.cache):
            projected = self.linear(f"h.{n}.attn.c_attn", self.norm(f"h.{n}.ln_1", x))
            query, key, value = projected.reshape(3, self.heads, 1, -1)
            keys.index_copy_(1, position, key)
            values.index_copy_(1, position, value)
            seen = ad.arange(keys.shape[1], device=self.device) <= position
            mixed = F.scaled_dot_product_attention(query, keys, values, attn_mask=seen[None])
            x = x + self.linear(f"h.{n}.attn.c_proj", mixed.reshape(1, -1))
            hidden = F.gelu(self.linear(f"h.{n}.mlp.c_fc", self.norm(f"h.{n}.ln_2", x)), approximate="tanh")
            x = x + self.linear(f"h.{n}.mlp.c_proj", hidden)
        return (self.norm("ln_f", x) @ self.weights["wte.weight"].T)[0]


def load(name, length, device):
    """A function from a token and its position to the next token's scores, for texts of up to `length` tokens."""
    config = json.loads(file_of(name, "config.json").read_text())
    if length > config["n_positions"]:
        raise SystemExit(f"{name} reads at most {config['n_positions']} tokens, and this text would have {length}")
    weights = ad.load(file_of(name, "model.safetensors"), map_location=device)
    model = ad.compile(GPT2(config, {name: tensor.float() for name, tensor in weights.items()}, length))
    return lambda token, position: model(ad.tensor([token], device=device), ad.tensor([position], device=device))


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--top-k", type=int, default=40, help="draw among this many; 1 always takes the likeliest")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    ad.manual_seed(args.seed)
    tokenizer = Tokenizer.from_file(str(file_of(args.model, "tokenizer.json"))).compile()
    tokens = tokenizer.encode(args.prompt).ids
    if not tokens:
        parser.error("the prompt is empty")
    length = len(tokens) + args.tokens
    scores_after = load(args.model, length, ad.best_device())
    for position in range(length - 1):
        scores = scores_after(tokens[position], position)
        if position == len(tokens) - 1:
            best, choices = scores.cpu().topk(min(args.top_k, len(scores)))
            tokens.append(choices[ad.multinomial(best.softmax(0), 1)].item())
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
