from rollbook.text import table


def test_columns_line_up_whatever_the_width_of_their_characters():
    accented = "e\N{COMBINING ACUTE ACCENT}"
    rows = [("漢字", "1"), (accented, "字"), ("abcde", "100")]
    assert table(("task", "n"), rows, right={1}).splitlines() == [
        "task     n",
        "-----  ---",
        "漢字     1",
        f"{accented}       字",
        "abcde  100",
    ]


def test_a_models_text_is_neither_markup_nor_control_codes():
    text = "[bold]a[/] :smile: \x1b[2J\n\u202e"
    assert table(["text"], [[text]]).splitlines()[2:] == [r"[bold]a[/] :smile: \x1b[2J\n\u202e"]


def test_a_table_without_rows_has_its_header():
    assert table(("a", "bb"), []) == "a  bb\n-  --"
