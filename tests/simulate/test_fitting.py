import numpy as np
import orjson
import pytest

from banditstream.errors import InputError
from banditstream.features.encoders import encoders
from banditstream.settings import parse_settings
from banditstream.simulate import Site, read_labelled
from banditstream.simulate.fitting import site_events, table_events

FRUIT = "kind,weight,colour,ripe\napple,150,red,yes\nlime,60.5,green,no\napple,,green,?\n"
SCHEMA = {
    "age": {"type": "number", "center": 40, "scale": 12, "missing": "refuse"},
    "spent": {"type": "number", "log": True},
    "member": "boolean",
    "device": ["phone", "tablet", "desktop"],
    "city": "hashed",
}


def table(tmp_path, text=FRUIT, label=None):
    (tmp_path / "t.csv").write_text(text)
    return read_labelled(tmp_path / "t.csv", label)


@pytest.mark.parametrize(
    "tree",
    [
        {"model": {"context_dim": 3}},
        {"model": {"context_dim": 20, "arm_dim": 2}},
        {"features": {"context": SCHEMA, "arm": SCHEMA}},
    ],
)
def test_events_fit_the_settings_and_their_features_carry_the_clusters(tree):
    settings = parse_settings(tree)
    events, (context, arm) = site_events(settings, Site(users=500), 0), encoders(settings)
    visits = events.source.visits(np.arange(2000))
    impressions = [orjson.loads(value) for _, value in events.impressions(visits, visits.numbers)]
    arms = [orjson.loads(value) for _, value in events.pool_changes(range(0), range(20), 0)]
    matrix, causes = context.encode([impression["context"] for impression in impressions])
    assert not causes and not arm.encode([each["features"] for each in arms])[1]
    mixes = events.source.user_mixes[visits.users]
    unexplained = (mixes - matrix @ np.linalg.lstsq(matrix, mixes)[0]).var(axis=0).sum() / mixes.var(
        axis=0
    ).sum()
    assert unexplained < (0.8 if context.dim == 3 else 0.2)


def test_a_table_becomes_numbers_and_one_hot_categories(tmp_path):
    fruit = table(tmp_path)
    assert (fruit.classes, fruit.labels.tolist()) == (["apple", "lime"], [0, 1, 0])
    assert fruit.matrix().tolist() == [[150, 0, 1, 0, 1], [60.5, 1, 0, 1, 0], [0, 1, 0, 0, 0]]
    assert table(tmp_path, label="COLOUR").classes == ["green", "red"]


def test_units_and_stray_capitals_change_nothing(tmp_path):
    typed = table(
        tmp_path, "kind,weight,colour,ripe\napple,150 g,red,yes\nlime,60.5 g,Green,no\nAPPLE,,green,?\n"
    )
    assert typed.classes == ["apple", "lime"] and np.array_equal(typed.matrix(), table(tmp_path).matrix())
    assert table(tmp_path, "letter,size\na,1\nA,2\n").classes == ["A", "a"]


def test_each_pass_visits_every_row_and_only_its_class_is_clicked(tmp_path):
    source = table_events(parse_settings({"model": {"context_dim": 6}}), table(tmp_path), 1, 0).source
    visits = source.visits(np.arange(6))
    assert np.bincount(visits.users).tolist() == [2, 2, 2] and (visits.contexts[:, 0] == 1).all()
    assert source.clicks(visits, np.ones((6, 1), int))[:, 0].tolist() == (visits.users == 1).tolist()


def test_under_a_schema_rows_are_objects(tmp_path):
    settings = parse_settings({"features": {"context": {"Weight": "number", "ripe": "boolean"}}})
    assert table_events(settings, table(tmp_path), 1, 0).contexts == [
        {"Weight": 150, "ripe": True},
        {"Weight": 60.5, "ripe": False},
        {"Weight": None, "ripe": None},
    ]


@pytest.mark.parametrize(
    ("text", "tree", "cause"),
    [
        (FRUIT, {"model": {"context_dim": 3}}, "set model.context_dim = 6"),
        (FRUIT, {"features": {"context": {"size": "number"}}}, "size is not among"),
        (FRUIT + ",1,red,no\n", {}, "line 5: kind is empty"),
        ("kind,weight\na,1\nb,2\na,3\nb,4 kg\n", {}, "line 5: weight is '4 kg'"),
        ("kind,weight\na,1\n", {}, "1 classes"),
        (FRUIT + "Total,210.5,,\n", {}, "line 5: this looks like a row of totals"),
        ("kind,weight\n", {}, "needs rows"),
        ("kind,id\n" + "".join(f"{n % 2},n{n}\n" for n in range(2000)), {}, "id has 2,000 categories"),
    ],
    ids=range(8),
)
def test_a_table_that_does_not_fit_is_refused_with_its_cause(tmp_path, text, tree, cause):
    with pytest.raises(InputError, match=cause):
        table_events(parse_settings(tree), table(tmp_path, text), 1, 0)


@pytest.mark.parametrize("weight", ["1,250", "1 250", "1.250,5"])
def test_thousands_marks_do_not_turn_numbers_into_categories(tmp_path, weight):
    with pytest.raises(InputError, match=r"line 3: weight is .* among numbers"):
        table(tmp_path, f'kind,weight\nlime,60.5\nmelon,"{weight}"\nmelon,"2{weight}"\n')
