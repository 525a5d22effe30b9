import pytest
import torch

from guard_telemetry.engines import modules


def rope(rows):
    module = torch.nn.Module()
    module.cos_sin_cache = torch.zeros(rows, 2)
    return module


@pytest.mark.parametrize(
    ("parts", "rows"),
    [
        ({"local": rope(64), "scaled": rope(256)}, 64),
        ({"vision": rope(16), "text": rope(256)}, 256),
        ({"wpe": torch.nn.Embedding(64, 1)}, 64),
        ({"embed_positions": torch.nn.Embedding(66, 1)}, 64),
        ({"alibi": torch.nn.Module()}, None),
    ],
)
def test_positions_are_bounded_by_the_shortest_table_of_token_positions(parts, rows):
    assert modules.position_rows(torch.nn.ModuleDict(parts), trained_tokens=64) == rows


def test_an_embedding_that_has_lost_its_size_is_an_error_and_no_smaller_bound():
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(9, 1)})
    with pytest.raises(AttributeError, match="org_vocab_size"):
        modules.embedded_ids(model, torch.nn.Embedding)
