"""The manual's tables say what the route file's own descriptions say."""

from gateway.routes.schema.sections import RouteFile
from tests.manual.tables import MARKED, OF_KINDS, PAGES, SECTIONS, refreshed

# A sentence elsewhere names the keys of these.
WITHOUT_A_TABLE = {
    "AuthSection",
    "DeadLetterSection",
    "ListenSection",
    "PatternsSection",
    "RemoteTlsSection",
    "UserRateSection",
}


def test_no_page_is_stale():
    assert [page.name for page in PAGES if refreshed(page) != page.read_text()] == [], "run `make docs`"


def test_a_table_that_was_edited_by_hand_is_stale(tmp_path):
    page = tmp_path / "route-file.md"
    page.write_text("Before\n<!-- table: LimitsSection -->\n| `memory` | Old | 1MiB |\n<!-- end of table -->\nAfter\n")
    text = refreshed(page)
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "Old" not in text
    assert "| `disk_free` | The disk space to leave free. | 256MiB |" in text


def test_every_key_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    shown = {found[2] for found in MARKED.finditer(manual)}
    bases = {name for name, section in SECTIONS.items() if section.__subclasses__() and section is not RouteFile}
    assert {*SECTIONS, *OF_KINDS} - shown - bases == WITHOUT_A_TABLE
    assert [key for name in WITHOUT_A_TABLE for key in SECTIONS[name].known_keys() if f"`{key}`" not in manual] == []
