"""From files to labelled tokens, and from those to the rows of each step."""

import csv
import io
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sample_model import EOS, make_config

from bitproof.errors import BadInput
from bitproof.train.config.resolve import load_config
from bitproof.train.config.schema import Dataset
from bitproof.train.data.batches import IGNORED, Batches, Position, pack
from bitproof.train.data.samples import prepare
from bitproof.train.schedule import Schedule

ROWS = [
    {"instruction": 'Say "NA", twice; é', "input": "", "output": "NA\nNA"},
    {"instruction": "Agent?", "input": "a, b", "output": "007"},
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return load_config(make_config(tmp_path_factory.mktemp("bench")))


@pytest.fixture
def read(config, tmp_path):
    def prepared(name, content, kind="alpaca", **keys):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = [Dataset(path=str(tmp_path / name), type=kind)]
        return prepare(config.model_copy(update={"datasets": data, "val_set_size": 0} | keys))

    return prepared


def labelled(data):
    samples = data.train
    spans = map(samples.span, range(len(samples)))
    return [data.tokenizer.decode(samples.tokens[s][samples.labelled[s]]) for s in spans]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(separator):
    writer = csv.DictWriter(text := io.StringIO(), ROWS[0], delimiter=separator)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", lines(ROWS).encode("utf-16")),
        ("a.jsonl", lines([ROWS[0] | {"input": None}, ROWS[1]])),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.csv", table(",").encode("utf-8-sig")),
        ("a.csv", "sep=;\n" + table(";") + ";;\n"),
        ("a.tsv", table("\t")),
        ("a.parquet", None),
        ("a.csv", table("|").encode("utf-32")),
        ("a.jsonl", b"".join(lines([row]).encode("utf-8-sig") for row in ROWS)),
    ],
    ids=range(10),
)
def test_every_way_to_save_gives_the_same_tokens(read, tmp_path, name, content):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read(name, content).train.digest() == read("clean.jsonl", lines(ROWS)).train.digest()


def test_prompts_are_masked(read):
    assert labelled(read("a.jsonl", lines(ROWS))) == [f"NA\nNA{EOS}", f"007{EOS}"]


def test_only_the_assistants_turns_count_even_where_others_say_the_same(read):
    turns = [("user", "hi"), ("assistant", "hi"), ("user", "more"), ("assistant", "no")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    keys = {"chat_template": "chatml", "tokens": ["<|im_end|>"], "eot_tokens": ["<|im_end|>"]}
    data = read("a.jsonl", lines([row]), "chat_template", **keys)
    assert labelled(data) == ["hi<|im_end|>no<|im_end|>"]


def test_long_text_is_split_and_long_answers_are_counted_as_dropped(read):
    text = read("a.txt", "ant bee " * 40 + "\n\ncat\n", "completion", sequence_len=32)
    assert text.train.lengths.max() == 32
    assert text.tokenizer.decode(text.train.tokens) == f"{'ant bee ' * 40}{EOS}cat{EOS}"
    more = [{"instruction": "x", "output": "y " * 500}, {"instruction": "x", "output": ""}]
    data = read("a.jsonl", lines([*ROWS, *more]))
    assert data.dropped == {"longer than 192 tokens": 1, "with nothing to predict": 1}
    assert "a.jsonl, line 3" in data.report[1]


def test_bad_rows_are_named(read):
    with pytest.raises(BadInput, match=r"(?s)line 2: no field 'output'.*line 4: not JSON"):
        read("a.jsonl", lines([ROWS[0], {"instruction": "x"}, ROWS[1]]) + "{oops\n")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'instruction,output\n"a\nb",c\n\nd\n', "line 5: no field 'output'"),
        (b"instruction,output\na,b,c\n", "line 2: 3 cells under 2"),
        (b'instruction,output\na,b\n"c,d\ne,f\n', "line 3: unexpected end"),
        (b"instruction,output\na,b\ncaf\xe9,c\n", r"not UTF-8 text, near .*caf\\xe9"),
    ],
)
def test_a_bad_csv_row_is_named_by_its_first_line(read, content, said):
    with pytest.raises(BadInput, match=said):
        read("a.csv", content)


@given(st.lists(st.integers(1, 192), min_size=1, max_size=60), st.booleans())
def test_packing_keeps_every_sample_once(config, lengths, in_order):
    rows = pack(
        np.array(lengths), config.model_copy(update={"sample_packing_sequentially": in_order})
    )
    assert sorted(i for row in rows for i in row) == list(range(len(lengths)))
    assert max(sum(lengths[i] for i in row) for row in rows) <= 192


def test_a_packed_row_restarts_positions_and_predicts_nothing_across_samples(read, config):
    data = read("a.txt", "ant bee\ncat dog eel\n", "completion")
    batch = Batches(data.train, config, 0, 1, training=True).collate([[0, 1]])
    first, both = data.train.lengths[0], data.train.lengths.sum()
    assert batch.position_ids[0, first] == 0
    assert batch.targets[0, first - 1] == IGNORED
    assert (batch.targets != IGNORED).sum() == both - 2


def test_resuming_anywhere_sees_the_same_rows(config):
    """Fault F34 repeats the first shuffle on resuming. It shows on 12 samples in batches of 2."""
    plain = config.model_copy(update={"sample_packing": False})
    batches = Batches(prepare(config).train.take(slice(12)), plain, 0, 1, training=True)
    steps = list(islice(batches.steps(Position()), 12))
    assert [rows for rows, _ in steps[:6]] != [rows for rows, _ in steps[6:]]
    for done in range(1, 12):
        assert list(islice(batches.steps(steps[done - 1][1]), 12 - done)) == steps[done:]


@pytest.mark.parametrize("name", ["cosine", "linear", "constant_with_warmup"])
def test_learning_rates_are_those_of_transformers(config, name):
    config = config.model_copy(update={"lr_scheduler": name, "warmup_steps": 4})
    optimizer = torch.optim.SGD([torch.zeros(1)], config.learning_rate)
    theirs = transformers.get_scheduler(name, optimizer, 4, config.max_steps)
    for step in range(1, config.max_steps + 1):
        assert Schedule(config, 10).learning_rate(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
