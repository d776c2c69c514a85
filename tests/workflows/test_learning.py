import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import featmem
from tests.support import bare_memory, blobs, picture, write_pictures


def teach(memory, images, kinds, **options):
    write_pictures(images / "train", kinds, 20)
    write_pictures(images / "test", kinds, 5, start=100)
    featmem.ingest(memory, images)
    shutil.rmtree(images)
    return featmem.update(memory, **options)


def write(memory, names, seed=0):
    for split, count in (("train", 30), ("test", 10)):
        features, labels = blobs(names, count, seed=seed + count)
        memory.write(features, labels=labels, split=split)


@pytest.mark.parametrize("learner", ["transformer", "branch", "ridge"])
def test_old_classes_outlive_their_images(memory, images, learner):
    teach(memory, images, ["rows", "columns"], learner=learner, keep=5)
    result = teach(memory, images, ["checks"])
    assert (result.model, result.learner, result.dropped) == (2, learner, 15)
    assert result.scores.recall == {"checks": 1, "columns": 1, "rows": 1}
    assert result.previous_scores.recall == {"columns": 1, "rows": 1}
    status = featmem.status(memory)
    assert (status.records, status.dropped, status.keep) == (30, 45, "5")
    assert [version.classes for version in status.versions] == [2, 3]


@pytest.mark.parametrize("learner", ["transformer", "branch", "ridge"])
def test_every_learner_takes_a_map(make_memory, images, learner):
    memory = make_memory(tap="1")
    teach(memory, images, ["rows", "columns"], learner=learner, keep=8, epochs=10)
    assert teach(memory, images, ["checks"], epochs=10).scores.accuracy > 0.6
    assert featmem.evaluate(memory).records == 15


def test_predict_sorts_stores_nothing_and_marks_the_unfamiliar(memory, images, tmp_path):
    teach(memory, images, ["rows", "columns"])
    write_pictures(images, ["rows", "columns"], 1, start=500)
    Image.fromarray(np.full((32, 32, 3), (255, 0, 0), np.uint8)).save(images / "knee.png")
    head = (memory.path / "HEAD").read_bytes()
    featmem.predict(memory, images, out=tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["file", "label", "confidence", "p_columns", "p_rows", "unfamiliar"]
    names = ["columns/p500_columns.png", "knee.png", "rows/p500_rows.png"]
    assert [row[0] for row in rows] == [f"{images}/{name}" for name in names]
    assert [rows[0][1], rows[2][1]] == ["columns", "rows"]
    assert [row[-1] for row in rows] == ["0", "1", "0"]
    assert (memory.path / "HEAD").read_bytes() == head


def test_images_score_as_their_records_do(memory, images):
    teach(memory, images, ["rows", "columns"])
    write_pictures(images, ["rows", "columns", "checks"], 5, start=100)
    on_split, on_images = featmem.evaluate(memory), featmem.evaluate(memory, images)
    assert on_images.confusion == on_split.confusion == [[5, 0], [0, 5]]
    assert on_images.left_out == 5


def test_several_findings_end_to_end(make_memory, images, tmp_path):
    memory, lines = make_memory(multi_label=True), ["file,label,split"]
    kinds = {"No Finding": [], "H": ["rows"], "V": ["columns"], "H|V": ["rows", "columns"]}
    for seed in range(100):
        label = list(kinds)[seed % 4]
        layers = [picture(kind, seed) // 3 for kind in ["plain", *kinds[label]]]
        Image.fromarray(sum(layers)).save(images / f"{seed}.png")
        lines.append(f"{seed}.png,{label},{'test' if seed < 20 else 'train'}")
    (tmp_path / "sheet.csv").write_text("\n".join(lines))
    featmem.ingest(memory, images, labels=tmp_path / "sheet.csv")
    featmem.update(memory)
    assert featmem.evaluate(memory).class_auroc == {"H": 1, "V": 1}
    answers = featmem.predict(memory, [images / f"{seed}.png" for seed in range(4)]).predictions
    assert [answer.label for answer in answers] == list(kinds)


def test_versions_can_be_chosen_and_compared(tmp_path):
    memory = bare_memory(tmp_path / "memory")
    for names in (["a", "b"], ["c"]):
        write(memory, names)
        featmem.update(memory)
    first, second = featmem.evaluate(memory, model=1), featmem.evaluate(memory)
    assert (first.records, first.left_out, second.records) == (20, 10, 30)
    assert {episode: s.records for episode, s in second.by_episode.items()} == {1: 20, 2: 10}
    assert second.by_site["General"].records == 30
    assert (second.continual.acc, second.continual.forgetting) == (1, 0)
    with pytest.raises(featmem.InputError, match="no model 7"):
        featmem.evaluate(memory, model=7)


def test_a_corrected_label_is_something_new_to_learn(memory, images, tmp_path):
    teach(memory, images, ["rows", "columns"])
    with pytest.raises(featmem.InputError, match="nothing new"):
        featmem.update(memory)
    renamed = [f"p{number}_rows.png,stripes" for number in [*range(20), *range(100, 105)]]
    (tmp_path / "sheet.csv").write_text("\n".join(["file,label", *renamed]))
    featmem.label(memory, tmp_path / "sheet.csv")
    assert featmem.update(memory).scores.recall == {"columns": 1, "stripes": 1}


def test_records_of_a_single_class_wait_for_a_second(tmp_path):
    memory = bare_memory(tmp_path / "memory")
    write(memory, ["a"])
    with pytest.raises(featmem.InputError, match="one class"):
        featmem.update(memory)
    write(memory, ["b"])
    assert featmem.update(memory).new_records == 60
