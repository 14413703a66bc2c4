"""Where rows come from: folders with splits, URLs, tokenized rows and corpora to pretrain on."""

import gzip
import json
import sys
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import datasets
import pytest
from sample_model import make_config

from bitproof.errors import BadInput, CannotRun
from bitproof.train.command import require_packages
from bitproof.train.config.migration import from_version_1
from bitproof.train.config.resolve import load_config
from bitproof.train.config.schema import Config, Dataset, HeldOutDataset, PretrainingDataset
from bitproof.train.data.samples import prepare
from bitproof.train.data.sources import read_rows

TYPED = ["007", "1.50", "NA", "12"]


def table(*outputs):
    return "instruction,output\n" + "".join(f"a,{output}\n" for output in outputs)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def outputs(path, kind=Dataset, notes=None, infer=False, **keys):
    data = kind(path=str(path), type="alpaca", **keys)
    return [row["output"] for _, row in read_rows(data, ["instruction", "output"], notes, infer)]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def folder(tmp_path):
    def written(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return written


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = load_config(make_config(tmp_path_factory.mktemp("sources")))
    return config.model_copy(update={"val_set_size": 0, "shuffle_merged_datasets": False})


@pytest.mark.parametrize("name", ["train.csv", "data/train-00000-of-00001.csv", "sub/rows.csv"])
def test_a_folders_values_stay_as_they_were_typed(folder, name):
    assert outputs(folder({name: table(*TYPED)})) == TYPED


def test_an_old_run_keeps_the_values_that_it_was_given(folder):
    assert outputs(folder({"train.csv": table(*TYPED)}), infer=True) == [7.0, 1.5, None, 12.0]


def test_a_word_inside_a_name_is_no_split(folder):
    more = lines([{"instruction": "b", "output": "c"}])
    assert outputs(folder({"latest.csv": table("007"), "more.jsonl": more})) == ["007", "c"]


def test_splits_are_chosen_sliced_and_joined(folder):
    path = folder({"train.csv": table(*TYPED), "test.csv": table("t", "u"), "more.csv": table("x")})
    assert outputs(path, notes=(notes := Counter())) == TYPED
    assert "belong to no split" in next(iter(notes))
    assert outputs(path, split="train[:50%]+test[-1:]") == ["007", "1.50", "u"]
    assert outputs(path, HeldOutDataset) == ["t", "u"]
    with pytest.raises(BadInput, match="has no split 'validation', only train, test"):
        outputs(path, split="validation")


def test_a_test_set_with_no_test_split_says_that_it_takes_the_train_split(folder):
    path = folder({"train.csv": table("a")})
    assert outputs(path, HeldOutDataset, notes := Counter()) == ["a"]
    assert "has no test split" in next(iter(notes))


def test_an_old_run_still_validates_on_the_train_split(folder):
    path = folder({"train.csv": table("a"), "test.csv": table("t")})
    held_out = HeldOutDataset(path=str(path), type="alpaca")
    config = from_version_1(Config(base_model="m", learning_rate=1, test_datasets=[held_out]))
    assert [row["output"] for _, row in read_rows(config.test_datasets[0], ["output"])] == ["a"]


def test_a_list_of_names_reads_each_subset(folder):
    subsets = "".join(f"- config_name: {n}\n  data_files: {n}/train.csv\n" for n in "ab")
    files = {"a/train.csv": table("007"), "b/train.csv": table("NA")}
    path = folder(files | {"README.md": f"---\nconfigs:\n{subsets}---\n"})
    assert outputs(path, name=["b", "a"]) == ["NA", "007"]


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_binary_folders_have_splits_too(tmp_path, form):
    splits = {"train": TYPED, "test": ["t"]}
    tables = {name: datasets.Dataset.from_dict({"output": rows}) for name, rows in splits.items()}
    if form == "saved":
        datasets.DatasetDict(tables).save_to_disk(tmp_path)
    else:
        for name, rows in tables.items():
            rows.to_parquet(tmp_path / f"{name}.parquet")
    assert outputs(tmp_path, split="train[1:3]") == TYPED[1:3]
    assert outputs(tmp_path, HeldOutDataset) == ["t"]


def test_a_url_is_read_like_a_file(folder, monkeypatch):
    path = folder({"a.csv": table(*TYPED), "bad.jsonl": "{oops\n"})
    (path / "a.csv.gz").write_bytes(gzip.compress(table(*TYPED).encode()))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=path)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert outputs(f"{url}/a.csv") == outputs(f"{url}/a.csv.gz") == TYPED
            assert outputs("csv", data_files=[f"{url}/a.csv"], split="train[:1]") == ["007"]
            with pytest.raises(BadInput, match=f"^{url}/bad.jsonl, line 1: not JSON"):
                outputs(f"{url}/bad.jsonl")
            with pytest.raises(BadInput, match=f"cannot load data set {url}/absent.csv"):
                outputs(f"{url}/absent.csv")
        finally:
            server.shutdown()


def test_other_file_systems_are_fsspecs(folder):
    assert outputs((folder({"a.csv": table(*TYPED)}) / "a.csv").as_uri()) == TYPED


def prompts(config, folder, rows, kind="alpaca", **keys):
    data = Dataset(path=str(folder({"a.jsonl": lines(rows)}) / "a.jsonl"), type=kind)
    return prepare(config.model_copy(update={"datasets": [data]} | keys))


def test_a_fields_name_matches_in_any_case(config, folder):
    row = {"instruction": "Translate", "input": "Guten Tag", "output": "Good day"}
    odd = {"Instruction ": "Translate", "Input": "Guten Tag", "OUTPUT": "Good day"}
    want = prompts(config, folder, [row]).train.digest()
    assert prompts(config, folder, [odd]).train.digest() == want
    dropped = {"instruction": "Translate", "Input": "Guten Tag", "output": "Good day"}
    assert prompts(from_version_1(config), folder, [dropped]).train.digest() != want


@pytest.mark.parametrize("kind", [None, "alpaca"])
def test_tokenized_rows_are_taken_as_they_are(config, folder, kind):
    row = {
        "input_ids": [5, 6, 7, 0],
        "labels": [-100, -100, 7, -100],
        "attention_mask": [1, 1, 1, 0],
    }
    samples = prompts(config, folder, [row], kind).train
    assert samples.tokens.tolist() == [5, 6, 7]
    assert samples.labelled.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"text": "a"}, "no field 'input_ids'.*need a `type`"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "unshifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "differ in length"),
        ({"input_ids": [5, 2**40], "labels": [-100, -100]}, "below the tokenizer's"),
        ({"input_ids": [5.5], "labels": [5]}, "whole numbers"),
    ],
    ids=range(5),
)
def test_bad_tokenized_rows_are_refused_by_cause(config, folder, row, said):
    with pytest.raises(BadInput, match=said):
        prompts(config, folder, [row], None)


def test_one_data_set_is_shuffled_before_rows_are_held_out(config, folder):
    rows = [{"input_ids": [1, i], "labels": [1, i]} for i in range(100)]

    def held_out(**keys):
        keys |= {"val_set_size": 10, "shuffle_merged_datasets": True}
        samples = prompts(config, folder, rows, None, **keys).validation
        return samples.tokens[samples.starts + 1].tolist()

    shuffled = datasets.Dataset.from_dict({"i": range(100)}).shuffle(seed=config.seed)
    assert held_out() == list(shuffled["i"])[90:]
    assert held_out(curriculum_sampling=True) == list(range(90, 100))


@pytest.mark.parametrize("strategy", ["drop", "truncate", "raise"])
def test_long_text_is_split_whatever_the_strategy(config, folder, strategy):
    rows = [{"text": "ant bee " * 40}]
    want = prompts(config, folder, rows, "completion", sequence_len=32).train.digest()
    keys = {"sequence_len": 32, "excess_length_strategy": strategy}
    assert prompts(config, folder, rows, "completion", **keys).train.digest() == want


def corpus(config, path, skip=0, **keys):
    sets = [PretrainingDataset(path=str(path), skip=skip)]
    return prepare(config.model_copy(update={"datasets": [], "pretraining_dataset": sets} | keys))


def test_a_document_to_pretrain_on_becomes_the_tokenizers_own_windows(config, folder):
    text = "ant bee cat dog eel fox gnu hen " * 9
    data = corpus(config, folder({"a.txt": text}) / "a.txt", sequence_len=32)
    data.tokenizer.backend_tokenizer.no_truncation()
    whole = data.tokenizer.backend_tokenizer.encode(text)
    whole.truncate(31, stride=15)
    want = [[*window.ids, data.tokenizer.eos_token_id] for window in (whole, *whole.overflowing)]
    samples = data.train
    assert [samples.tokens[samples.span(i)].tolist() for i in range(len(samples))] == want


def test_only_as_much_of_a_corpus_is_read_as_the_steps_need(config, folder):
    path = folder({"a.jsonl": lines({"text": f"ant bee {i}"} for i in range(9)) + "{oops\n"})
    data = corpus(config, path / "a.jsonl", skip=2, sample_packing=False, max_steps=3)
    assert data.tokenizer.decode(data.train.tokens) == "".join(f"ant bee {i}" for i in range(2, 8))


def test_only_what_reads_through_datasets_needs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "rows.jsonl").write_text('{"output": "a"}\n')
    require_packages()
    file = Dataset(path=str(tmp_path / "rows.jsonl"), type="alpaca")
    assert [row for _, row in read_rows(file, ["output"])] == [{"output": "a"}]
    for other in ({"path": "org/data"}, {"split": "train[:1]"}):
        with pytest.raises(CannotRun, match="needs the package datasets"):
            list(read_rows(file.model_copy(update=other), ["output"]))
