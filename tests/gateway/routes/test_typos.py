import pytest

from gateway.routes.problems import one_typo_from


@pytest.mark.parametrize("name", ["ordres", "order", "orderss", "orfers", "Orders", "rders", "roders"])
def test_one_slip(name):
    assert one_typo_from(name, ["invoices", "orders"]) == "orders"


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("orders", "orders"),
        ("ordre", "orders"),
        ("jobs-1", "jobs-2"),
        ("q10.in", "q1.in"),
        ("line.a", "line.b"),
        ("shop-de", "shop-dk"),
        ("in", "on"),
    ],
)
def test_other_names_and_series(name, other):
    assert one_typo_from(name, [other]) is None
