import torch

from composer_ext.core.recompute.compiling import compile_apart


def test_one_blocks_shapes_do_not_make_anothers_graph_dynamic():
    shapes = []

    def backend(graph, inputs):
        shapes.append(
            [node.meta["example_value"].shape for node in graph.graph.find_nodes(op="call_function", target=torch.sin)]
        )
        return graph

    for rows in (4, 8):
        compile_apart(lambda x: torch.sin(x), {"backend": backend})(torch.ones(rows, 3))
    assert [[type(size) for size in shape] for (shape,) in shapes] == [[int, int], [int, int]]
