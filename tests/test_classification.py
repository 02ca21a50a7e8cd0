import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tsfast.data.options import Spelling
from tsfast.tasks import classification, pretraining
from tsfast.tasks.ridge import ridge
from tsfast.training.settings import Options, Output
from tsfast.training.team import Team

from .test_commands import TINY, invoke, run  # noqa: F401
from .test_runs import STORED

STEPS = np.arange(64)


def samples(kind, seed, count=40):
    """Two classes that differ as `kind` says."""
    random, second = np.random.default_rng(seed), np.arange(count)[:, None] % 2
    place, noise = random.integers(8, 56, (count, 1)), random.normal(size=(count, 64))
    values = {
        "frequency": np.sin(STEPS / (1 + 3 * second) + place) + 0.1 * noise,
        "a detail of one shape": np.sin(STEPS / 9)
        + 0.02 * second * (STEPS // 6 == 4)
        + noise / 500,
        "a shape anywhere": (abs(STEPS - place) < 2 + 4 * second) + 0.05 * noise,
        "level": 100 + 3 * second + noise,
        "size": (1 + 2 * second) * noise,
    }[kind]
    return pd.DataFrame(values).add_prefix("t").assign(label=np.array(["=a", "b"])[second[:, 0]])


@pytest.fixture(scope="module")
def encoder():
    options = Options.of(max_steps=4, d_model=32, d_ff=32, layers=1)
    return pretraining.fit(samples("frequency", 0), None, "label", options, Output())


def classifier(encoder, frame, unfreeze=False, output=None, **options):
    output = output or Output()
    return classification.fit(frame, encoder, unfreeze, None, Options.of(**options), output)


@pytest.mark.parametrize(
    "kind", ["frequency", "a detail of one shape", "a shape anywhere", "level", "size"]
)
def test_defaults_find_what_tells_the_classes_apart(encoder, kind):
    trained = classifier(encoder, samples(kind, 0))
    assert trained.evaluate(samples(kind, 1), Spelling(), Team())["test"]["accuracy"] >= 0.95


def test_random_labels_give_no_confidence(encoder):
    frame = samples("level", 0, 200).assign(label=np.random.default_rng(0).integers(3, size=200))
    trained = classifier(encoder, frame)
    assert trained.metrics["validation"]["accuracy"] < 0.45
    guesses = trained.predict(samples("level", 1), Spelling(), Team())
    assert guesses["probability"].mean() < 0.45


def test_the_nearest_neighbour_by_hand(encoder):
    train, test = samples("size", 0), samples("size", 1)
    trained = classifier(encoder, train)

    def accuracy(frame, rank):
        differences = frame.to_numpy()[:, None, :-1] - train.to_numpy()[:, :-1]
        nearest = (differences.astype(float) ** 2).sum(2).argsort(1)[:, rank]
        return pytest.approx((train["label"].to_numpy()[nearest] == frame["label"]).mean())

    assert trained.metrics["baselines"]["nearest_neighbour"]["accuracy"] == accuracy(train, 1)
    scores = trained.evaluate(test, Spelling(), Team())
    assert scores["baselines"]["nearest_neighbour"]["accuracy"] == accuracy(test, 0)
    assert "verdict" not in scores
    trained.model.head.weight.data.neg_()
    assert "nearest neighbour beats" in trained.evaluate(train, Spelling(), Team())["verdict"]


@given(st.integers(3, 12), st.integers(1, 20))
def test_ridge_predicts_each_row_as_if_it_were_left_out(rows, width):
    features, targets = torch.randn(rows, width).double() + 3, torch.randn(rows, 2).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tsfast.tasks.ridge._PENALTIES", [0.1])
        weight, bias, _ = ridge(features[1:], targets[1:])
        torch.testing.assert_close(ridge(features, targets)[2][0], weight @ features[0] + bias)


@pytest.mark.parametrize("unfreeze", [False, True])
def test_only_unfreezing_changes_the_encoder_and_both_resume(encoder, tmp_path, unfreeze):
    frame = samples("frequency", 0)
    frame.iloc[3, 10:20] = np.nan
    first, again = (
        classifier(encoder, frame, unfreeze, Output(tmp_path, resume=True), epochs=2) for _ in "12"
    )
    torch.testing.assert_close(first.model.state_dict(), again.model.state_dict(), rtol=0, atol=0)
    before, after = (next(one.model.encoder.parameters()) for one in (encoder, first))
    assert before.equal(after) != unfreeze
    assert first.metrics["validation"]["accuracy"] == 1


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for seed, name in enumerate(("train", "test")):
        samples("frequency", seed).iloc[:, ::-1].to_csv(folder / name, index=False, header=False)
    first, train = folder / "encoder", folder / "train"
    assert not invoke("pretrain", train, "--label", 0, "--out", first, "--epochs", 1, *TINY)
    assert not invoke("finetune", first, train, "--task", "classify", "--out", folder / "run")
    return folder


def test_the_commands(run, stored):  # noqa: F811
    table = run("evaluate", stored / "run", stored / "test")
    assert all(word in table for word in ("nearest neighbour", "commonest class", "accuracy"))
    guesses = pd.read_csv(io.StringIO(run("predict", stored / "run", stored / "test")))
    assert guesses["label"].tolist() == ["'=a", "b"] * 20
    restoring = json.loads(run("evaluate", stored / "encoder", stored / "test", "--json"))
    assert restoring["test"]["windows"] == 40


@pytest.mark.slow
def test_export_gives_the_probabilities_and_no_training_series(run, stored):  # noqa: F811
    import onnxruntime

    run("export", stored / "run", "--out", path := stored / "model.onnx")
    x = pd.read_csv(stored / "test", header=None).iloc[:, 1:].to_numpy(np.float32)
    (got,) = onnxruntime.InferenceSession(path).run(None, {"x": x[..., None]})
    guesses = pd.read_csv(io.StringIO(run("predict", stored / "run", stored / "test")))
    np.testing.assert_allclose(got.max(1), guesses["probability"], atol=1e-3)
    examples = load_file(stored / "run" / "model.safetensors")["examples"]
    assert examples[0].numpy().tobytes() not in path.read_bytes()


def test_a_classifier_of_format_1_still_opens(run):  # noqa: F811
    got = pd.read_csv(io.StringIO(run("predict", STORED / "classifier", STORED / "rows.csv")))
    pd.testing.assert_frame_equal(got, pd.read_csv(STORED / "classifier.csv"), atol=2e-4)
    assert "commonest class" in run("evaluate", STORED / "classifier", STORED / "rows.csv")
