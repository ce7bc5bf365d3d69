"""A character-level GPT. It trains on any UTF-8 text file, then samples from what it learned.

python examples/gpt.py input.txt --steps 2000
"""

import argparse
from pathlib import Path

import autodiff as ad
import autodiff.nn.functional as F
from autodiff import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary, context, width, heads, layers):
        super().__init__()
        self.token, self.place = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.token(ids) + self.place.weight)))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
for name, default in {
    "steps": 2000,
    "batch": 32,
    "context": 64,
    "width": 128,
    "heads": 4,
    "layers": 4,
    "sample": 500,
}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()

try:
    text = args.file.read_text(encoding="utf-8-sig")  # which drops a byte-order mark
except UnicodeDecodeError as error:
    line, byte = error.object[: error.start].count(b"\n") + 1, error.object[error.start]
    parser.error(f"{args.file} is not UTF-8 text: line {line} has the byte {byte:#04x}; save it again as UTF-8")
except OSError as error:
    parser.error(f"cannot read {args.file}: {error.strerror}")
if len(text) <= args.context:
    parser.error(f"the text must be longer than the context, {args.context} characters")
alphabet = sorted(set(text))
id_of = {character: i for i, character in enumerate(alphabet)}

ad.manual_seed(0)
device = ad.best_device()
data = ad.tensor([id_of[character] for character in text], device=device)
model = GPT(len(alphabet), args.context, args.width, args.heads, args.layers).to(device)
optimizer = ad.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1)


@ad.compile
def step():
    starts = ad.randint(len(data) - args.context, (args.batch, 1), device=device)
    rows = data[starts + ad.arange(args.context + 1, device=device)]
    loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


@ad.compile
@ad.no_grad()
def advance(window):
    """Draw the next character. The window slides, so its shape never changes and this compiles once."""
    drawn = ad.multinomial(model(window)[:, -1].softmax(-1), 1)
    return ad.cat([window[:, 1:], drawn], 1)


for i in range(args.steps):
    loss = step()
    if i % 100 == 0 or i == args.steps - 1:
        print(f"step {i}: loss {loss.item():.4f}")

window = data[None, : args.context].clone()
for _ in range(args.sample):
    window = advance(window)
    print(alphabet[window[0, -1].item()], end="", flush=True)
print()
