"""The weights of public models, from their published sizes. `shrink` divides widths and depths, for a CPU."""

from harness import Shapes


def mlp(shrink: int) -> Shapes:
    """Six tensors, whose step is all host time."""
    widths = 64, 256, 256, 8
    return [shape for fan_in, fan_out in zip(widths, widths[1:]) for shape in ((fan_out, fan_in), (fan_out,))]


def lora(shrink: int) -> Shapes:
    """Adapters of rank 16 on the four attention projections of Llama 2 7B's 32 layers."""
    width = 4096 // shrink
    return [(16, width), (width, 16)] * 4 * _depth(32, shrink)


def resnet50(shrink: int) -> Shapes:
    def normalised(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    channels = 64 // shrink
    shapes = normalised(channels, 3, 7)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        narrow = 64 // shrink << stage
        shapes += normalised(4 * narrow, channels, 1)  # the shortcut
        for _ in range(_depth(blocks, shrink)):
            shapes += normalised(narrow, channels, 1) + normalised(narrow, narrow, 3)
            channels = 4 * narrow
            shapes += normalised(channels, narrow, 1)
    return [*shapes, (1000, channels), (1000,)]


def gpt2(shrink: int) -> Shapes:
    """The smallest, of 124 million values, with separate query, key and value projections."""
    width = 768 // shrink
    norm = [(width,), (width,)]
    attention = [(width, width), (width,)] * 4
    feed_forward = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    layers = (norm + attention + norm + feed_forward) * _depth(12, shrink)
    return [(50257 // shrink, width), (1024 // shrink, width), *layers, *norm]


def llama1b(shrink: int) -> Shapes:
    """Llama 3.2 1B: 32 heads of 64, eight of them for keys and values, and a tied output layer."""
    width, shared, hidden = 2048 // shrink, 512 // shrink, 8192 // shrink
    attention = [(width, width), (shared, width), (shared, width), (width, width)]
    feed_forward = [(hidden, width), (hidden, width), (width, hidden)]
    layers = [(width,), *attention, (width,), *feed_forward] * _depth(16, shrink)
    return [(128256 // shrink, width), *layers, (width,)]


def hidden_matrices(shapes: Shapes) -> Shapes:
    """What Muon is for: a transformer's matrices but its embeddings, which come first."""
    first_layer = next(place for place, shape in enumerate(shapes) if len(shape) == 1)
    return [shape for shape in shapes[first_layer:] if len(shape) == 2]


def _depth(layers: int, shrink: int) -> int:
    return max(2, layers // shrink)


MODELS = {model.__name__: model for model in (mlp, lora, resnet50, gpt2, llama1b)}
