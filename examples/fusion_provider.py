"""A fusion provider that replaces the pattern `x * sigmoid(x)` with a kernel of one's own."""

import autodiff as ad
from autodiff import kernels as kl


@ad.kernel(dtypes=[ad.float32], grid=lambda x: kl.cdiv(x.numel(), 256))
def swish(x: kl.In, out: kl.Out):
    at = kl.program_id() * 256 + kl.arange(256)
    exists = at < x.numel()
    value = kl.load(x, at, exists, other=0)
    kl.store(out, at, value * kl.sigmoid(value), exists)


class Swish(ad.fusion.Provider):
    name = "swish"

    def rewrite(self, graph):
        return ad.fusion.replace_nodes(graph, self.match)

    def match(self, node):
        """A function and the nodes to call it on, if it should compute this node."""
        if node.name == "mul" and node.layout.dtype is ad.float32 and node.layout.size:
            x, gate = ad.fusion.operands(node)
            if x is not None and gate is not None and gate.name == "sigmoid" and ad.fusion.operands(gate) == [x]:
                return swish, [x]
        return None


if __name__ == "__main__":
    ad.fusion.register(Swish())
    print(ad.compile(lambda x: (x * x.sigmoid()).sum()).plan(ad.randn(1000)))
