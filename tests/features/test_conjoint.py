import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import sparse, special

from banditstream.cli import main
from banditstream.errors import InputError
from banditstream.features.conjoint import load_conjoint
from banditstream.features.conjoint_bilinear import fit_bilinear, with_constant
from banditstream.features.encoders import encoders
from banditstream.offline.logs import open_log
from banditstream.settings import parse_settings
from tests import needs

needs.module("sklearn", "offline")
planted = importlib.import_module("benchmarks.paper_features")


def test_the_bilinear_model_recovers_its_own_click_rates():
    rng = np.random.default_rng(0)
    users, articles, weights = rng.random((40_000, 3)), rng.random((12, 2)), rng.normal(size=(4, 3))
    shown = rng.integers(12, size=len(users))

    def rates(weights):
        return special.expit((with_constant(users) @ weights * with_constant(articles)[shown]).sum(axis=1))

    fitted = fit_bilinear(
        sparse.csr_array(users), articles, shown, 1.0 * (rng.random(len(users)) < rates(weights))
    )
    assert np.abs(rates(fitted) - rates(weights)).mean() < 0.1 * rates(weights).std()


@pytest.mark.long
def test_learned_features_recover_planted_clusters_and_beat_a_context_free_bandit():
    site = planted.Site.plant(0, articles=40)
    site.click_rates *= 4  # so that a short log will do
    figures = planted.measure(site, 50_000, 60_000)
    assert figures["user features kept"] < 1000
    assert figures["user clusters (adjusted Rand index)"] > 0.7
    assert figures["article clusters (adjusted Rand index)"] > 0.9
    assert figures["linucb-hybrid"] > 1.15 * figures["ucb"]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, site = (
        tmp_path_factory.mktemp("raw"),
        planted.Site.plant(0, user_dim=30, article_dim=12, articles=15),
    )
    users, _, shown, clicks = site.visits(3000)
    for name, first, rows in (
        ("log", "arm,reward", (shown, clicks, users.toarray())),
        ("arms", "arm", (range(15), site.articles)),
    ):
        header = ",".join([first, *(f"f{at}" for at in range(rows[-1].shape[1]))])
        np.savetxt(folder / f"{name}.csv", np.column_stack(rows), "%d", ",", header=header, comments="")
    log = [str(folder / "log.csv"), "--arms-table", str(folder / "arms.csv")]
    result = CliRunner().invoke(main, ["features", "fit", *log, "--out", str(folder / "features"), "--json"])
    assert json.loads(result.stdout)["users"]["raw_dim"] == 30
    return folder / "features", log, users.toarray(), site.articles[shown]


def test_apply_writes_the_vectors_that_a_worker_makes(fitted, tmp_path):
    file, log, users, articles = fitted
    command = ["features", "apply", str(file), *log, "--uniform", "--out", str(tmp_path)]
    assert "3,000 rows" in CliRunner().invoke(main, command).stdout
    [batch] = open_log(tmp_path)
    context, arm = encoders(parse_settings({"features": {"file": str(file)}}))
    np.testing.assert_allclose(batch.contexts, context.encode(users.tolist())[0])
    np.testing.assert_allclose(batch.arm_features[batch.arms], arm.encode(articles.tolist())[0])
    np.testing.assert_allclose(batch.contexts[:, 1:].sum(axis=1), batch.contexts[:, 0])
    assert set(batch.pool_sizes) == {15}
    assert "already holds a log" in CliRunner().invoke(main, command).stderr


def test_the_file_loads_without_scikit_learn_and_takes_a_user_with_no_features(fitted):
    code = f"""
import sys
from banditstream.features.conjoint import load_conjoint
assert abs(load_conjoint({str(fitted[0])!r}).users.transform([[0] * 30]).sum() - 2) < 1e-9
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"conjoint_version": 2}, "format version 2; upgrade"),
        ({"users_centres": np.zeros((5, 1))}, "do not fit together"),
        ({"users_kept": np.array([{}], object)}, "allow_pickle"),
    ],
)
def test_a_newer_damaged_or_pickled_file_is_refused(fitted, tmp_path, change, cause):
    with np.load(fitted[0]) as arrays:
        np.savez(tmp_path / "other.npz", **dict(arrays) | change)
    with pytest.raises(InputError, match=cause):
        load_conjoint(tmp_path / "other.npz")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_are_fitted_and_transformed_by_column_name(library, tmp_path):
    from banditstream.features.conjoint_fit import fit_conjoint

    rng, make = np.random.default_rng(0), needs.module(library, "test").DataFrame
    users, articles = rng.random((300, 3)), rng.random((6, 2))
    shown, clicks = rng.integers(6, size=300), rng.integers(2, size=300)
    events = make(dict(zip("abc", users.T, strict=True), shown=shown, click=clicks))
    if library == "pandas":
        events.index = rng.permutation(300)
    items = make(dict(zip("xy", articles.T, strict=True)))
    fit_conjoint(events[list("abc")], items, events["shown"], events["click"], clusters=2).save(
        tmp_path / "f"
    )
    named, plain = load_conjoint(tmp_path / "f"), fit_conjoint(users, articles, shown, clicks, clusters=2)
    assert named.digest == plain.digest
    assert (
        named.users.transform(events[["c", "click", "a", "b"]]).tolist()
        == plain.users.transform(users).tolist()
    )
    with pytest.raises(InputError, match="no column 'b'"):
        named.users.transform(events[["a", "c", "click"]])


def test_apply_takes_a_tables_columns_by_name(fitted, tmp_path):
    file, (table, *arms), users, _ = fitted
    frame = needs.module("polars", "offline").read_csv(table)
    frame.select(frame.columns[::-1]).write_csv(tmp_path / "log.csv")
    command = [
        "features",
        "apply",
        str(file),
        str(tmp_path / "log.csv"),
        *arms,
        "--out",
        str(tmp_path / "out"),
    ]
    assert CliRunner().invoke(main, command).exit_code == 0
    [batch] = open_log(tmp_path / "out").without_propensities()
    np.testing.assert_allclose(batch.contexts, load_conjoint(file).users.transform(users))


@pytest.mark.parametrize(
    ("cell", "arm_cell", "cause"),
    [("Oslo", 1, "log.csv 'city' holds text"), (1, "red", "the arms' features 'colour' holds text")],
)
def test_fit_names_a_text_column(tmp_path, monkeypatch, cell, arm_cell, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(f"arm,reward,age,city\na,1,3,{cell}\n")
    (tmp_path / "arms.csv").write_text(f"arm,colour\na,{arm_cell}\n")
    command = ["features", "fit", "log.csv", "--arms-table", "arms.csv", "--out", "f"]
    assert cause in CliRunner().invoke(main, command).stderr


def test_a_file_that_the_first_release_wrote_means_what_it_did():
    features = load_conjoint(Path(__file__).with_name("released") / "features-1.npz")
    assert (features.digest, features.users.names) == ("4c9a6ebcd0d1c5fb", ())
    np.testing.assert_allclose(features.users.transform([[1, 2, 3]]), [[1, 0.9999829033, 1.70966914e-05]])
