"""Trains a small transformer whose layers are specs, and then the same one in plain PyTorch.

Only the forward passes are written. With no GPU, the model is tiny.
"""

import time
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

import kgen


def spec(name, inputs, outputs, sizes=None, **compute):
    return kgen.define(
        name, types={"T": "floats"}, inputs=inputs, outputs=outputs, sizes=sizes or {}, compute=compute
    )


SPECS = SimpleNamespace(
    embed=spec(
        "embed",
        {"table": "T[v, c]", "tokens": "int64[b, t]"},
        {"x": "T[b, t, c]"},
        x="table.at(v=tokens, outside=0)",
    ),
    add_norm=spec(
        "add_norm",
        {"x": "T[b, t, c]", "branch": "T[b, t, c]", "gain": "T[c]"},
        {"total": "T[b, t, c]", "normed": "T[b, t, c]"},
        total="T(x + branch)",
        normed="total * rsqrt(mean(square(total), over=c) + 1e-5) * gain",
    ),
    rope=spec(
        "rope",
        {"x": "T[b, t, (part, h, half, d)]", "cos": "float32[t, d]", "sin": "float32[t, d]"},
        {"q": "T[b, t, h, (half, d)]", "k": "T[b, t, h, (half, d)]", "v": "T[b, t, h, (half, d)]"},
        {"part": 3, "half": 2},
        turned="x * cos + x.at(half=1 - half) * sin * (2 * half - 1)",
        q="turned.at(part=0)",
        k="turned.at(part=1)",
        v="x.at(part=2)",
    ),
    attention=spec(
        "attention",
        {"q": "T[b, i, h, d]", "k": "T[b, j, h, d]", "v": "T[b, j, h, e]"},
        {"y": "T[b, i, (h, e)]"},
        weight="softmax(sum(q * k, over=d) / sqrt(size(d)), over=j, where=j <= i)",
        y="sum(T(weight) * v, over=j, where=j <= i)",
    ),
    mlp=spec(
        "mlp",
        {"x": "T[b, t, c]", "gate": "T[f, c]", "up": "T[f, c]", "down": "T[c, f]"},
        {"y": "T[b, t, c]"},
        hidden="silu(sum(x * gate, over=c)) * sum(x * up, over=c)",
        y="sum(T(hidden) * down, over=f)",
    ),
    loss=spec(
        "loss",
        {"logits": "T[b, t, v]", "label": "int64[b, t]"},
        {"loss": "float32[]"},
        loss="mean(logsumexp(logits, over=v) - logits.at(v=label, outside=nan), over=(b, t))",
    ),
)


class Plain:
    """The same six layers."""

    def embed(self, table, tokens):
        return functional.embedding(tokens, table)

    def add_norm(self, x, branch, gain):
        return (total := x + branch), functional.rms_norm(total, gain.shape, gain, 1e-5)

    def rope(self, x, cos, sin):
        def turned(x):
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

        q, k, v = x.unflatten(-1, (3, -1, 2 * cos.shape[1])).unbind(2)
        cos, sin = cos[:, None], sin[:, None]
        return turned(q), turned(k), v

    def attention(self, *qkv):
        y = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True)
        return y.transpose(1, 2).flatten(2)

    def mlp(self, x, gate, up, down):
        return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def loss(self, logits, label):
        return functional.cross_entropy(logits.flatten(0, 1).float(), label.flatten())


def weight(*shape):
    return nn.Parameter(torch.randn(shape) * 0.02)


class Block(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers, hidden = layers, width * 11 // 4
        self.first_gain, self.second_gain = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.qkv, self.out = weight(3 * width, width), weight(width, width)
        self.gate, self.up, self.down = weight(hidden, width), weight(hidden, width), weight(width, hidden)

    def forward(self, x, normed, cos, sin):
        layers = self.layers
        attended = layers.attention(*layers.rope(normed @ self.qkv.T, cos, sin))
        x, normed = layers.add_norm(x, attended @ self.out.T, self.first_gain)
        return layers.add_norm(x, layers.mlp(normed, self.gate, self.up, self.down), self.second_gain)


class Transformer(nn.Module):
    def __init__(self, layers, size):
        super().__init__()
        self.layers, self.head = layers, weight(size.vocabulary, size.width)
        self.table = nn.Parameter(torch.randn(size.vocabulary, size.width))
        self.blocks = nn.ModuleList(Block(layers, size.width) for _ in range(size.depth))

    def forward(self, tokens, labels, cos, sin):
        # The table's rows start with the scale that a norm would give.
        x = normed = self.layers.embed(self.table, tokens)
        for block in self.blocks:
            x, normed = block(x, normed, cos, sin)
        return self.layers.loss(normed @ self.head.T, labels)


def text(size, steps):
    """Batches of a language in which each token can be followed by only two."""
    followers = torch.randint(size.vocabulary, (size.vocabulary, 2))
    tokens = [torch.randint(size.vocabulary, (steps, size.batch))]
    for _ in range(size.length):
        tokens.append(followers[tokens[-1], torch.randint(2, (steps, size.batch))])
    return torch.stack(tokens, -1)


def train(layers, size, device, dtype, steps=200, compiled=False):
    """The loss at each step, and the seconds that a step takes in the second half."""
    torch.manual_seed(0)
    with torch.device(device):
        model, batches = Transformer(layers, size).to(dtype), text(size, steps)
        angle = torch.outer(torch.arange(size.length), 1e4 ** -(torch.arange(0, size.head, 2) / size.head))
    optimiser = torch.optim.AdamW(model.parameters(), size.rate, fused=True)
    forward, tables, losses = torch.compile(model) if compiled else model, (angle.cos(), angle.sin()), []
    for step, batch in enumerate(batches):
        if step == steps // 2:
            losses[-1].item()  # This waits for the GPU.
            start = time.perf_counter()
        loss = forward(batch[:, :-1], batch[:, 1:], *tables)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist(), (time.perf_counter() - start) / (steps - steps // 2)


SMALL = SimpleNamespace(depth=8, width=1024, head=128, vocabulary=32768, batch=8, length=1024, rate=5e-4)
TINY = SimpleNamespace(depth=2, width=32, head=16, vocabulary=64, batch=4, length=24, rate=3e-3)

if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    setting = (SMALL, "cuda", torch.bfloat16) if on_gpu else (TINY, "cpu", torch.float32)
    ours, our_time = train(SPECS, *setting)
    theirs, their_time = train(Plain(), *setting, compiled=on_gpu)
    print("step    specs  PyTorch")
    for step in [*range(0, len(ours), 20), len(ours) - 1]:
        print(f"{step:4} {ours[step]:8.4f} {theirs[step]:8.4f}")
    print(f"  ms {our_time * 1e3:8.2f} {their_time * 1e3:8.2f}")
